// How calls and objects are shown to Python. Only this folder knows of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <tuple>

namespace hm::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_layers(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_files(nb::module_& module);
void bind_tools(nb::module_& module);
void bind_engine(nb::module_ module);

// Of None, a number, a contiguous buffer, a tensor, or an object of this module that is a `type`.
void* address_of(nb::handle given, const std::type_info& type);

// Python may give anything that `address_of` takes for a pointer.
template <class Value>
using Given = std::conditional_t<std::is_pointer_v<Value>, nb::handle, Value>;

template <class Value>
Value received(Given<Value> given) {
  if constexpr (std::is_pointer_v<Value>)
    return static_cast<Value>(address_of(given, typeid(std::remove_pointer_t<Value>)));
  else
    return given;
}

auto without_gil(auto work) {
  const auto take_back = [](PyThreadState* state) {
    // An interpreter that is exiting ends a daemon thread here by unwinding its stack, which in C++
    // would abort the process. So the thread waits for the exit.
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) pause();
    }
  };
  const std::unique_ptr<PyThreadState, decltype(take_back)> released(PyEval_SaveThread());
  return work();
}

// A function or method as Python calls it: with the GIL released.
template <class... Arguments>
auto unlocked_with(auto function) {
  return [function](Given<Arguments>... given) {
    const std::tuple<Arguments...> arguments{received<Arguments>(given)...};
    return without_gil([&] { return std::apply(function, arguments); });
  };
}
template <class Result, class... Arguments>
auto unlocked(Result (*function)(Arguments...)) {
  return unlocked_with<Arguments...>(function);
}
template <class Result, class Self, class... Arguments>
auto unlocked(Result (Self::*method)(Arguments...)) {
  return unlocked_with<Self&, Arguments...>(method);
}
template <class Result, class Self, class... Arguments>
auto unlocked(Result (Self::*method)(Arguments...) const) {
  return unlocked_with<const Self&, Arguments...>(method);
}

// Hands Python an object that has threads, or that threads use, and keeps alive what it points to.
// It is not destroyed at exit, when a daemon thread may still use it, nor in a forked child, which
// lacks its threads.
template <class Value, class... Arguments>
std::shared_ptr<Value> owned(nb::handle keeping, Arguments&&... arguments) {
  Value* made = without_gil([&] { return new Value(std::forward<Arguments>(arguments)...); });
  return {made, [kept = keeping.inc_ref(), creator = getpid()](Value* value) {
            if (getpid() != creator || !Py_IsInitialized()) return;
            without_gil([&] { delete value; });
            kept.dec_ref();
          }};
}

}  // namespace hm::python
