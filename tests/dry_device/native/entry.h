// ENTRY defines a C function that hands its name and its arguments to `dispatch` in bridge.py.
//
// On 64-bit Linux each integer or pointer argument fills one word, and is passed as a variadic one
// would be. So one definition fits every signature, and Python ignores the words it does not need.
#include <stdarg.h>

int Py_IsInitialized(void), PyGILState_Ensure(void);
void *Py_BuildValue(const char *, ...);
void PyGILState_Release(int), Py_DecRef(void *), *PyObject_CallFunction(void *, const char *, ...);
long PyLong_AsLong(void *);

void *dispatch;

// If Python raises, the exception stays set, and `failure` is what makes Cython look for it.
static long enter(const char *name, long failure, long first, va_list rest) {
  // While Python shuts down the models are gone, and CuPy only frees things. Answer None or 0.
  if (!Py_IsInitialized()) return failure ? 0 : (long)Py_BuildValue("");
  long words[WORDS] = {first};
  for (int i = 1; i < WORDS; i++) words[i] = va_arg(rest, long);
  int state = PyGILState_Ensure();
  void *answer = PyObject_CallFunction(dispatch, "sl", name, (long)words);
  long result = answer ? PyLong_AsLong(answer) : failure;
  Py_DecRef(answer);
  PyGILState_Release(state);
  return result;
}

#define ENTRY(name, failure)                          \
  long name(long first, ...) {                        \
    va_list rest;                                     \
    va_start(rest, first);                            \
    long result = enter(#name, failure, first, rest); \
    va_end(rest);                                     \
    return result;                                    \
  }
