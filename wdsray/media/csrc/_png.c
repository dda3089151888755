/* Undoes the row filters of a 16-bit grey PNG. libpng and Pillow branch on every byte, which the
 * noise in a microscope's low bits makes unpredictable; this chooses by masks instead.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>
#include <stdlib.h>

enum { NONE, SUB, UP, AVERAGE, PAETH };

static inline int predict(int filter, int left, int up, int corner) {
    if (filter != PAETH)
        return filter == SUB ? left : filter == UP ? up : filter == AVERAGE ? (left + up) / 2 : 0;
    int to_left = abs(up - corner), to_up = abs(left - corner);
    int to_corner = abs(left + up - 2 * corner), least = to_corner < to_up ? to_corner : to_up;
    int other = up ^ ((up ^ corner) & -(to_corner < to_up));
    return left ^ ((left ^ other) & -(least < to_left));
}

/* Each of a pixel's two bytes is predicted from the same byte of its neighbours. */
static inline void undo(
    int filter, const uint8_t *in, const uint16_t *above, uint16_t *out, Py_ssize_t width
) {
    for (Py_ssize_t x = 0, high = 0, low = 0, corner = 0; x < width; x++, in += 2) {
        int up = above ? above[x] : 0;
        high = (in[0] + predict(filter, high, up >> 8, corner >> 8)) & 255;
        low = (in[1] + predict(filter, low, up & 255, corner & 255)) & 255;
        out[x] = (uint16_t)(high << 8 | low);
        corner = up;
    }
}

static int undo_all(const uint8_t *in, uint16_t *out, Py_ssize_t height, Py_ssize_t width) {
    for (Py_ssize_t y = 0; y < height; y++, in += 1 + 2 * width, out += width) {
        const uint16_t *above = y ? out - width : NULL;
        switch (in[0]) { /* A constant filter gives each its own loop. */
        case NONE: undo(NONE, in + 1, above, out, width); break;
        case SUB: undo(SUB, in + 1, above, out, width); break;
        case UP: undo(UP, in + 1, above, out, width); break;
        case AVERAGE: undo(AVERAGE, in + 1, above, out, width); break;
        case PAETH: undo(PAETH, in + 1, above, out, width); break;
        default: return 0;
        }
    }
    return 1;
}

static PyObject *unfilter(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    Py_ssize_t width;
    int done = 0;
    if (!PyArg_ParseTuple(args, "y*nw*", &in, &width, &out)) return NULL;
    Py_ssize_t height = width > 0 ? out.len / 2 / width : 0;
    if (height && in.len == height * (1 + 2 * width)) {
        Py_BEGIN_ALLOW_THREADS
        done = undo_all(in.buf, out.buf, height, width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in), PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

static PyMethodDef methods[] = {
    {"unfilter", unfilter, METH_VARARGS, "unfilter(rows, width, out): whether it has filled `out`."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_png", NULL, -1, methods};

PyMODINIT_FUNC PyInit__png(void) { return PyModule_Create(&definition); }
