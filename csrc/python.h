// Python's values as C++ ones, through the stable ABI, so that one build serves every Python from 3.11 on.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace kernelgate::python {

// Python has set an exception, which the caller will see.
struct Raised {};

// Converts to the type that it initialises. A pointer comes from an integer, and an enum from its number.
class Value {
 public:
  explicit Value(PyObject* owned) : object_(owned) {
    if (!owned) throw Raised();
  }

  Value field(PyObject* name) const { return Value(PyObject_GetAttr(object_.get(), name)); }

  std::string text() const {
    const char* characters = PyUnicode_AsUTF8AndSize(object_.get(), nullptr);
    if (!characters) throw Raised();
    return characters;
  }

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() const {
    if constexpr (std::is_floating_point_v<T>) {
      return checked(PyFloat_AsDouble(object_.get()));
    } else {
      const long long number = checked(PyLong_AsLongLong(object_.get()));
      if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<T>(number);
      } else {
        if (static_cast<long long>(T(number)) != number) throw std::invalid_argument("a size is out of range");
        return T(number);
      }
    }
  }

 private:
  template <class T>
  static T checked(T result) {
    if (result == -1 && PyErr_Occurred()) throw Raised();
    return result;
  }

  struct Release {
    void operator()(PyObject* object) const { Py_DECREF(object); }
  };
  std::unique_ptr<PyObject, Release> object_;
};

// A named tuple's field. The name is made once for each place that asks.
#define KERNELGATE_FIELD(value, name)                                \
  (value).field([] {                                                 \
    static PyObject* const key = PyUnicode_InternFromString(#name); \
    return key;                                                      \
  }())

// Lets other threads run Python for as long as it lives.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

// Makes a function of one named tuple callable from Python. It returns nothing, a bool or an address.
template <auto Function>
PyMethodDef method(const char* name) {
  const PyCFunction call = [](PyObject*, PyObject* argument) -> PyObject* {
    try {
      const Value value(Py_NewRef(argument));
      if constexpr (std::is_void_v<decltype(Function(value))>) {
        Function(value);
        return Py_NewRef(Py_None);
      } else if constexpr (std::is_same_v<decltype(Function(value)), bool>) {
        return PyBool_FromLong(Function(value));
      } else {
        return PyLong_FromVoidPtr(const_cast<void*>(Function(value)));
      }
    } catch (const Raised&) {
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  return {name, call, METH_O, nullptr};
}

}  // namespace kernelgate::python
