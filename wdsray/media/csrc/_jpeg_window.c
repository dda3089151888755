/* Decodes one rectangle of a baseline JPEG, with calls of libjpeg-turbo that no Python package
 * exposes. libjpeg reads the header and turns coefficients into pixels; the Huffman codes are
 * read here, since it has no quick way past those outside the rectangle.
 *
 * Nothing is linked: `bind` finds the functions in the copy that Pillow has loaded. Nothing is
 * reported either: a file that is damaged or at all unusual gives None, and jpeg.py takes over.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h>

#include "_jpeg_huffman.h"

#define FUNCTIONS(X) \
    X(std_error) X(CreateDecompress) X(mem_src) X(read_header) X(has_multiple_scans) \
    X(start_decompress) X(crop_scanline) X(skip_scanlines) X(read_scanlines) X(destroy_decompress)

#define DECLARE(name) __typeof__(jpeg_##name) *name;
static struct { FUNCTIONS(DECLARE) bool bound; } lib;

/* How this begins in jpegint.h. That is no public header, so jpeg.py lists the versions. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
};

/* Chroma is interpolated across, so a cropped row is wrong at its ends, and libjpeg does not
 * interpolate rows of four pixels or fewer. Decoding this many more on each side avoids both. */
#define MARGIN 4

typedef struct {
    Py_buffer file;
    int left, top, right, bottom, shrink, checked_rows, channels, bgr;
    uint8_t *pixels;
} Request;

typedef struct {
    struct jpeg_decompress_struct jpeg; /* First, so that the callbacks can find the rest. */
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Table *dc, *ac; /* By their numbers in the file. */
    Stream stream;
    const uint8_t *marker, *end; /* Where the stream ends in the file, and where the file does. */
    unsigned mcus, first_column, last_column;
    int last_dc[MAX_COMPS_IN_SCAN];
} Decoder;

static void give_up(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg)->escape, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0) give_up(jpeg); /* A warning. */
}

static bool is_used_up(const Stream *stream) { return stream->end - stream->at < 8; }

/* libjpeg calls this for each MCU in turn, without `blocks` in rows that it skips. */
static boolean read_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
    Decoder *d = (Decoder *)jpeg;
    unsigned interval = jpeg->restart_interval, column = d->mcus % jpeg->MCUs_per_row;
    if (interval && d->mcus && d->mcus % interval == 0) {
        if (!is_used_up(&d->stream) || d->marker[1] != JPEG_RST0 + (d->mcus / interval - 1) % 8 ||
            !(d->marker = unstuff(&d->stream, d->marker + 2, d->end)))
            give_up((j_common_ptr)jpeg);
        memset(d->last_dc, 0, sizeof d->last_dc);
    }
    bool wanted = blocks && d->first_column <= column && column <= d->last_column;
    for (int b = 0; b < jpeg->blocks_in_MCU; b++) {
        int c = jpeg->MCU_membership[b];
        jpeg_component_info *component = jpeg->cur_comp_info[c];
        if (!read_block(&d->stream, &d->dc[component->dc_tbl_no], &d->ac[component->ac_tbl_no],
                        &d->last_dc[c], wanted ? *blocks[b] : NULL))
            give_up((j_common_ptr)jpeg);
    }
    d->mcus++;
    return TRUE;
}

static bool take_over_scan(Decoder *d) {
    j_decompress_ptr jpeg = &d->jpeg;
    for (int c = 0, last_ac = -1; c < jpeg->comps_in_scan; c++) {
        int dc = jpeg->cur_comp_info[c]->dc_tbl_no, ac = jpeg->cur_comp_info[c]->ac_tbl_no;
        JHUFF_TBL *dc_codes = jpeg->dc_huff_tbl_ptrs[dc], *ac_codes = jpeg->ac_huff_tbl_ptrs[ac];
        fill_symbols(&d->dc[dc], dc_codes->bits, dc_codes->huffval);
        if (ac == last_ac) continue; /* The two chroma components share theirs, as a rule. */
        fill_symbols(&d->ac[ac], ac_codes->bits, ac_codes->huffval);
        fill_leaps(&d->ac[ac]);
        last_ac = ac;
    }
    jpeg->entropy->decode_mcu = read_mcu;
    return (d->marker = unstuff(&d->stream, jpeg->src->next_input_byte, d->end));
}

/* Whether it is grey, 4:4:4, 4:2:2, 4:4:0 or 4:2:0, in one scan of Huffman codes. */
static bool is_ordinary(j_decompress_ptr jpeg) {
    for (int c = 0; c < jpeg->num_components; c++) {
        int most = c == 0 && jpeg->num_components == 3 ? 2 : 1;
        jpeg_component_info *component = &jpeg->comp_info[c];
        if (component->h_samp_factor > most || component->v_samp_factor > most) return false;
    }
    bool lossless = jpeg->Se != DCTSIZE2 - 1;
    return jpeg->data_precision == 8 && !lossless && !jpeg->arith_code &&
           !lib.has_multiple_scans(jpeg);
}

static bool read_window(Decoder *d, const Request *r) {
    j_decompress_ptr jpeg = &d->jpeg;
    /* This gives up if the library's version or layout is not that of our headers. */
    lib.CreateDecompress(jpeg, JPEG_LIB_VERSION, sizeof *jpeg);
    lib.mem_src(jpeg, r->file.buf, r->file.len);
    lib.read_header(jpeg, TRUE);
    if (!is_ordinary(jpeg)) return false;
    jpeg->scale_num = 1, jpeg->scale_denom = r->shrink;
    jpeg->out_color_space = r->channels == 1 ? JCS_GRAYSCALE : r->bgr ? JCS_EXT_BGR : JCS_EXT_RGB;
    lib.start_decompress(jpeg); /* Which checks the Huffman tables. */
    int width = jpeg->output_width, height = jpeg->output_height;
    if (r->right > width || r->bottom > height || !take_over_scan(d)) return false;

    JDIMENSION start = Py_MAX(r->left - MARGIN, 0);
    JDIMENSION count = Py_MIN(r->right + MARGIN, width) - start;
    lib.crop_scanline(jpeg, &start, &count); /* Which widens them to the left edge of an MCU. */
    int mcu_width = DCTSIZE / r->shrink * jpeg->max_h_samp_factor;
    int mcu_height = DCTSIZE / r->shrink * jpeg->max_v_samp_factor;
    d->first_column = start / mcu_width, d->last_column = (start + count - 1) / mcu_width;

    /* libjpeg writes past the caches to a row that is aligned in memory, so this one is not. */
    JDIMENSION length = 1 + count * r->channels;
    JSAMPROW row = 1 + *jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, length, 1);
    size_t stride = (size_t)(r->right - r->left) * r->channels;
    lib.skip_scanlines(jpeg, r->top);
    for (int y = 0; y < r->bottom - r->top; y++) {
        if (lib.read_scanlines(jpeg, &row, 1) != 1) return false;
        memcpy(r->pixels + y * stride, row + (r->left - start) * r->channels, stride);
    }

    int checked = Py_MIN(r->checked_rows, height);
    while ((int)(d->mcus / jpeg->MCUs_per_row) * mcu_height < checked) read_mcu(jpeg, NULL);
    return d->marker[1] == JPEG_EOI && (checked < height || is_used_up(&d->stream));
}

static bool decode_window(const Request *r) {
    Table *tables = malloc(2 * NUM_HUFF_TBLS * sizeof *tables);
    Decoder d = {.stream.bytes = malloc(r->file.len + OVERRUN)};
    d.end = (const uint8_t *)r->file.buf + r->file.len;
    d.jpeg.err = lib.std_error(&d.errors);
    d.errors.error_exit = give_up, d.errors.emit_message = on_message;
    volatile bool done = false;
    if (tables && d.stream.bytes) {
        d.dc = tables, d.ac = tables + NUM_HUFF_TBLS;
        if (!setjmp(d.escape)) done = read_window(&d, r);
    }
    lib.destroy_decompress(&d.jpeg);
    free(d.stream.bytes), free(tables);
    return done;
}

static bool is_valid(const Request *r) {
    return 0 <= r->left && r->left < r->right && r->right <= JPEG_MAX_DIMENSION &&
           0 <= r->top && r->top < r->bottom && r->bottom <= JPEG_MAX_DIMENSION &&
           r->shrink > 0 && DCTSIZE % r->shrink == 0 && (r->channels == 1 || r->channels == 3);
}

static PyObject *window_as_bytes(Request *r) {
    Py_ssize_t size;
    if (!lib.bound || !is_valid(r) ||
        __builtin_mul_overflow((r->right - r->left) * r->channels, r->bottom - r->top, &size))
        return Py_NewRef(Py_None);
    PyObject *pixels = PyBytes_FromStringAndSize(NULL, size);
    if (!pixels) return NULL;
    r->pixels = (uint8_t *)PyBytes_AsString(pixels);
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = decode_window(r);
    Py_END_ALLOW_THREADS
    if (done) return pixels;
    Py_DECREF(pixels);
    return Py_NewRef(Py_None);
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Request r;
    if (!PyArg_ParseTuple(args, "y*(iiii)iiip", &r.file, &r.left, &r.top, &r.right, &r.bottom,
                          &r.shrink, &r.checked_rows, &r.channels, &r.bgr))
        return NULL;
    PyObject *result = window_as_bytes(&r);
    PyBuffer_Release(&r.file);
    return result;
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return PyBool_FromLong(false);
    __typeof__(lib) found = {.bound = true};
#define FIND(name) if (!(found.name = dlsym(library, "jpeg_" #name))) return PyBool_FromLong(false);
    FUNCTIONS(FIND)
    if (!lib.bound) lib = found; /* Only once, as another thread may be decoding. */
    return PyBool_FromLong(true);
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_VARARGS,
     "bind(path): use this libjpeg-turbo from now on. False unless it is loaded already."},
    {"decode", decode, METH_VARARGS,
     "decode(data, window, shrink, checked_rows, channels, bgr): the pixels as bytes, or None.\n\n"
     "The window is in the image made `shrink` times smaller. Its first `checked_rows` rows\n"
     "must be whole, and the file must have its end marker."},
    {0},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg_window", .m_methods = methods};

PyMODINIT_FUNC PyInit__jpeg_window(void) { return PyModuleDef_Init(&module); }
