"""A C extension that builds in a moment."""

import shutil
import sysconfig

import pytest

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def source(module, expression):
    """Return a module with one function, `answer`, which a library also exports as `raw`."""
    return f"""
        #include <Python.h>
        long raw(void) {{ return {expression}; }}
        static PyObject *answer(PyObject *s, PyObject *a) {{ return PyLong_FromLong(raw()); }}
        static PyMethodDef methods[] = {{{{"answer", answer, METH_NOARGS, 0}}, {{0}}}};
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{module}", 0, -1, methods}};
        PyMODINIT_FUNC PyInit_{module}(void) {{ return PyModule_Create(&module); }}
    """


def command(output, sources="k.c"):
    return f"cc -shared -fPIC -I{sysconfig.get_path('include')} {sources} -o {output}"


def build(project, output):
    done = project.run("sh", "-c", command(output))
    assert done.status == 0, done.output
