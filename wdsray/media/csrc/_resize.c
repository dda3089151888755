/* Crops, resizes and mirrors 8-bit RGB in one pass, from any array straight into another.
 *
 * The arithmetic is that of cykooz-resizer, bit for bit: columns are filtered before rows, with
 * weights of 16 bits. That library takes and gives only `bytes`, and cannot mirror, so a view cost
 * four copies. Here each output row is filtered twice while it is in the cache, and mirroring is
 * only another order of the weights. It needs AVX2; elsewhere the import fails, and nothing is lost
 * but speed.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))

/* For each output pixel along an axis: the first source pixel, and `taps` weights from there. */
typedef struct {
    int taps, precision, *first, *count;
    int16_t *weights;
} Filter;

static double kernel(double x, int bicubic) {
    x = fabs(x);
    if (!bicubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* `size` outputs for `length` pixels from `start`, of `limit` in all. `taps` is a multiple of 4. */
static int plan(Filter *filter, int limit, double start, double length, int size, int bicubic) {
    double scale = (start + length - start) / size, stretch = fmax(scale, 1), largest = 0;
    double radius = (bicubic ? 2 : 1) * stretch, shrink = 1 / stretch;
    size_t room = (size_t)ceil(radius) * 2 + 2;
    double *exact = calloc(room * size, sizeof(double));
    filter->first = malloc(2 * sizeof(int) * size);
    if (!exact || !filter->first) return free(exact), 0;
    filter->count = filter->first + size;
    for (int n = 0; n < size; n++) {
        double centre = start + (n + 0.5) * scale, sum = 0, *own = exact + n * room;
        int first = (int)(centre - radius), stop = (int)(centre + radius) + 1, count = 0;
        first = first < 0 ? 0 : first;
        for (int x = first; x < stop && x < limit; x++) {
            double weight = kernel((x - (centre - 0.5)) * shrink, bicubic);
            if (weight == 0 && count == 0) first++;
            else sum += own[count++] = weight;
        }
        while (count && own[count - 1] == 0) count--;
        for (int tap = 0; tap < count; tap++)
            if ((own[tap] /= sum) > largest) largest = own[tap];
        filter->first[n] = count ? first : 0;
        filter->count[n] = count;
        if (count > filter->taps) filter->taps = (count + 3) & ~3;
    }
    while (filter->precision < 21 && round(largest * (2 << filter->precision)) < 1 << 15)
        filter->precision++;
    filter->weights = calloc((size_t)filter->taps * size + 1, sizeof(int16_t));
    for (size_t n = 0; filter->weights && n < (size_t)size; n++)
        for (int tap = 0; tap < filter->count[n]; tap++) {
            double weight = exact[n * room + tap] * (1 << filter->precision);
            filter->weights[n * filter->taps + tap] = (int16_t)(weight + (weight < 0 ? -0.5 : 0.5));
        }
    free(exact);
    return filter->weights != NULL;
}

static int32_t pair(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return both;
}

/* Output row `y` at the source's width. `bytes` is at least 32. */
AVX2 static void filter_columns(
    const Filter *filter, int y, const uint8_t *pixels, Py_ssize_t stride, int bytes, uint8_t *row
) {
    const int16_t *weights = filter->weights + (size_t)y * filter->taps;
    const uint8_t *top = pixels + filter->first[y] * stride;
    const int count = filter->count[y], bits = filter->precision;
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32((1 << bits) >> 1);
    for (int next = 0; next < bytes; next += 32) {
        int at = next + 32 > bytes ? bytes - 32 : next;
        __m256i a = half, b = half, c = half, d = half;
        for (int tap = 0; tap < count; tap += 2) {
            const uint8_t *upper = top + tap * stride + at;
            __m256i one = _mm256_loadu_si256((const void *)upper);
            __m256i two = _mm256_loadu_si256((const void *)(upper + (tap + 1 < count) * stride));
            __m256i low = _mm256_unpacklo_epi8(one, two), high = _mm256_unpackhi_epi8(one, two);
            __m256i both = _mm256_set1_epi32(pair(weights + tap));
            a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), both));
            b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), both));
            c = _mm256_add_epi32(c, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), both));
            d = _mm256_add_epi32(d, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), both));
        }
        a = _mm256_packs_epi32(_mm256_srai_epi32(a, bits), _mm256_srai_epi32(b, bits));
        c = _mm256_packs_epi32(_mm256_srai_epi32(c, bits), _mm256_srai_epi32(d, bits));
        _mm256_storeu_si256((void *)(row + at), _mm256_packus_epi16(a, c));
    }
}

/* Four taps of four output pixels, as the loop below wants them: a pixel in each half of a
 * register, and for it a pair of weights for each of its channels. */
typedef struct {
    int32_t weights[2][2][8]; /* By register, and by pair of taps. */
    int32_t offsets[2][2];    /* By register, and by half. */
} Step;

static void arrange(const Filter *filter, int width, int flip, Step *step) {
    for (int x = 0; x < width; x += 4)
        for (int tap = 0; tap < filter->taps; tap += 4, step++)
            for (int n = 0; n < 4; n++) {
                int place = x + n < width ? x + n : width - 1;
                size_t source = flip ? width - 1 - place : place;
                const int16_t *weights = filter->weights + source * filter->taps + tap;
                step->offsets[n % 2][n / 2] = 3 * (filter->first[source] + tap);
                for (int k = 0; k < 8; k++)
                    step->weights[n % 2][k / 4][n / 2 * 4 + k % 4] = pair(weights + k / 4 * 2);
            }
}

/* Writes up to 12 bytes past the `width` pixels of `out`. */
AVX2 static void filter_row(
    const Filter *filter, const Step *step, const uint8_t *row, int width, uint8_t *out
) {
#define BOTH_HALVES(...) _mm256_broadcastsi128_si256(_mm_setr_epi8(__VA_ARGS__))
    const __m256i near = BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i far = BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    const __m256i packed = BOTH_HALVES(0, 1, 2, 4, 5, 6, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1);
    const int taps = filter->taps, bits = filter->precision;
    const __m256i half = _mm256_set1_epi32((1 << bits) >> 1);
    for (int x = 0; x < width; x += 4, out += 12) {
        __m256i sums[2] = {half, half};
        for (int tap = 0; tap < taps; tap += 4, step++)
            for (int n = 0; n < 2; n++) {
                __m128i low = _mm_loadu_si128((const void *)(row + step->offsets[n][0]));
                __m128i high = _mm_loadu_si128((const void *)(row + step->offsets[n][1]));
                __m256i pixels = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
                __m256i first = _mm256_loadu_si256((const void *)step->weights[n][0]);
                __m256i second = _mm256_loadu_si256((const void *)step->weights[n][1]);
                first = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), first);
                second = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), second);
                sums[n] = _mm256_add_epi32(sums[n], _mm256_add_epi32(first, second));
            }
        __m256i words =
            _mm256_packs_epi32(_mm256_srai_epi32(sums[0], bits), _mm256_srai_epi32(sums[1], bits));
        __m256i bytes = _mm256_shuffle_epi8(_mm256_packus_epi16(words, words), packed);
        _mm_storel_epi64((void *)out, _mm256_castsi256_si128(bytes));
        _mm_storel_epi64((void *)(out + 6), _mm256_extracti128_si256(bytes, 1));
    }
}

/* `box` is left, top, width and height. Returns 0 if memory is short. */
static int resize(const Py_buffer *in, const double *box, int bicubic, int flip, Py_buffer *out) {
    const int columns = (int)in->shape[1], height = (int)out->shape[0], width = (int)out->shape[1];
    Filter across = {0}, down = {0};
    Step *steps = NULL;
    uint8_t *row = NULL;
    int done = plan(&across, columns, box[0], box[2], width, bicubic)
        && plan(&down, (int)in->shape[0], box[1], box[3], height, bicubic)
        && (steps = malloc(sizeof(Step) * ((size_t)(width + 3) / 4 * (across.taps / 4) + 1)))
        && (row = calloc(3 * ((size_t)columns + across.taps + width) + 32, 1));
    if (done) {
        uint8_t *narrow = row + 3 * ((size_t)columns + across.taps) + 16;
        arrange(&across, width, flip, steps);
        for (int y = 0; y < height; y++) {
            filter_columns(&down, y, in->buf, in->strides[0], 3 * columns, row);
            filter_row(&across, steps, row, width, narrow);
            memcpy((uint8_t *)out->buf + y * out->strides[0], narrow, 3 * (size_t)width);
        }
    }
    free(across.first), free(across.weights), free(down.first), free(down.weights);
    free(steps), free(row);
    return done;
}

static int is_rgb(const Py_buffer *array, int least_width) {
    return array->ndim == 3 && array->itemsize == 1 && array->shape[2] == 3
        && array->strides[2] == 1 && array->strides[1] == 3
        && array->shape[0] >= 1 && array->shape[0] < 1 << 24
        && array->shape[1] >= least_width && array->shape[1] < 1 << 24;
}

static int is_within(double start, double length, Py_ssize_t limit) {
    return start >= 0 && length > 0 && start + length < limit + 1;
}

static PyObject *rgb(PyObject *module, PyObject *args) {
    PyObject *source, *target;
    Py_buffer in, out;
    double box[4];
    int bicubic, flip, done = 0;
    if (!PyArg_ParseTuple(
            args, "O(dddd)ppO", &source, box, box + 1, box + 2, box + 3, &bicubic, &flip, &target))
        return NULL;
    if (PyObject_GetBuffer(source, &in, PyBUF_STRIDES) < 0) return NULL;
    if (PyObject_GetBuffer(target, &out, PyBUF_STRIDES | PyBUF_WRITABLE) < 0)
        return PyBuffer_Release(&in), NULL;
    /* 11 pixels hold the 32 bytes that `filter_columns` reads at a time. */
    if (is_rgb(&in, 11) && is_rgb(&out, 1) && is_within(box[0], box[2], in.shape[1])
        && is_within(box[1], box[3], in.shape[0])) {
        Py_BEGIN_ALLOW_THREADS
        done = resize(&in, box, bicubic, flip, &out);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in), PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

static PyMethodDef methods[] = {
    {"rgb", rgb, METH_VARARGS,
     "rgb(pixels, (left, top, width, height), bicubic, flip, out): whether it has filled `out`."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_resize", NULL, -1, methods};

PyMODINIT_FUNC PyInit__resize(void) {
    if (!__builtin_cpu_supports("avx2"))
        return PyErr_SetString(PyExc_ImportError, "This processor lacks AVX2"), NULL;
    return PyModule_Create(&definition);
}
