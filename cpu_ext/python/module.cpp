// vllm_hybrid_moe.native.cpu_ext. Each area registers its own bindings.
#include "python/names.h"

namespace hm::python {

std::string python_name(const std::string& name) {
  std::string words;
  for (size_t i = name.starts_with('k'); i < name.size(); ++i) {
    if (!words.empty() && std::isupper(name[i]) && std::islower(name[i + 1])) words += '_';
    words += std::toupper(name[i]);
  }
  return words;
}

void* address_of(nb::handle given, const std::type_info& type) {
  if (given.is_none()) return nullptr;
  if (PyLong_Check(given.ptr())) return PyLong_AsVoidPtr(given.ptr());
  if (nb::inst_check(given) && (type == typeid(void) || type == nb::type_info(given.type())))
    return nb::inst_ptr<void>(given);
  if (!PyObject_CheckBuffer(given.ptr())) return address_of(given.attr("data_ptr")(), type);
  Py_buffer view;
  if (PyObject_GetBuffer(given.ptr(), &view, PyBUF_ND) != 0) throw nb::python_error();
  void* start = view.buf;
  // One of NumPy's numbers is a buffer too, but its value is meant.
  const bool is_number = view.ndim == 0;
  PyBuffer_Release(&view);
  return is_number ? address_of(given.attr("__index__")(), type) : start;
}

NB_MODULE(cpu_ext, module) {
  // What a daemon thread holds at exit is never freed, by design.
  nb::set_leak_warnings(false);
  module.def("address_of", [](nb::handle given) { return uintptr_t(received<void*>(given)); });
  bind_layers(module);
  bind_pool(module);
  bind_files(module);
  bind_tools(module);
  bind_engine(module.def_submodule("engine"));
}

}  // namespace hm::python
