// Constants, enums and structs go to Python by a list of their names. The compiler supplies every
// value, type and offset, and the order of a list does not matter.
#pragma once

#include "python/binding.h"

#define HM_CONSTANTS(module, ...)                                                                 \
  for_each_named(#__VA_ARGS__, std::tie(__VA_ARGS__), [&](const std::string& name, auto& value) { \
    module.attr(python_name(name).c_str()) = value;                                               \
  })

// An IntEnum.
#define HM_ENUM(module, Enum, ...)                                         \
  [&] {                                                                    \
    using enum Enum;                                                       \
    bind_enum<Enum>(module, #Enum, #__VA_ARGS__, std::tuple(__VA_ARGS__)); \
  }()

// A class that is built as Struct(like=None, **fields). A field that is not given is read from the
// attribute of that name in `like`, if there is a `like`. It keeps alive what it was built from,
// but not what is assigned to it later.
#define HM_STRUCT(module, Struct, ...) HM_FIELDS(bind_struct, module, Struct, __VA_ARGS__)

// What numpy.dtype takes, for a struct that Python holds in arrays.
#define HM_DTYPE(module, Struct, ...) HM_FIELDS(bind_dtype, module, Struct, __VA_ARGS__)

#define HM_FIELDS(bind, module, Struct, ...)                    \
  [&] {                                                         \
    struct Sample : Struct {                                    \
      auto listed() { return std::tie(__VA_ARGS__); }           \
    } sample{};                                                 \
    return bind<Struct>(module, #Struct, #__VA_ARGS__, sample); \
  }()

namespace hm::python {

// "kBadPlan" is "BAD_PLAN".
std::string python_name(const std::string& name);

inline std::vector<std::string> split(const char* names) {
  return nb::cast<std::vector<std::string>>(nb::str(names).attr("split")(", "));
}

void for_each_named(const char* names, auto values, auto visit) {
  const std::vector<std::string> list = split(names);
  auto name = list.begin();
  std::apply([&](auto&... value) { (visit(*name++, value), ...); }, values);
}

template <class Enum>
void bind_enum(nb::module_& module, const char* name, const char* names, auto values) {
  nb::enum_<Enum> bound(module, name, nb::is_arithmetic());
  for_each_named(names, values, [&](const std::string& member, Enum value) {
    bound.value(python_name(member).c_str(), value);
  });
}

template <class Struct, class Field>
void bind_field(nb::class_<Struct>& bound, const char* name, size_t offset) {
  const auto field = [offset](Struct& self) -> Field& {
    return *reinterpret_cast<Field*>(reinterpret_cast<char*>(&self) + offset);
  };
  const auto get = [field](Struct& self) {
    if constexpr (std::is_pointer_v<Field>)
      return uintptr_t(field(self));
    else
      return field(self);
  };
  const auto set = [field](Struct& self, Given<Field> given) {
    field(self) = received<Field>(given);
  };
  bound.def_prop_rw(name, get, set, nb::for_setter("value"_a.none()));
}

template <class Struct>
nb::class_<Struct> bind_struct(nb::module_& module, const char* name, const char* names,
                               auto& sample) {
  nb::class_<Struct> bound(module, name);
  for_each_named(names, sample.listed(), [&]<class Field>(const std::string& name, Field& field) {
    bind_field<Struct, Field>(bound, name.c_str(), uintptr_t(&field) - uintptr_t(&sample));
  });
  const auto build = [names](nb::pointer_and_handle<Struct> self, nb::handle like,
                             nb::kwargs fields) {
    new (self.p) Struct{};
    nb::inst_mark_ready(self.h);
    if (!like.is_none())
      for (const std::string& name : split(names))
        if (!fields.contains(name)) fields[name.c_str()] = like.attr(name.c_str());
    for (const auto [name, value] : fields) nb::setattr(self.h, name, value);
  };
  return bound.def("__init__", build, "like"_a = nb::none(), "fields"_a, nb::keep_alive<1, 3>());
}

// A pointer is a signed number, and a struct is raw bytes.
template <class Value>
nb::object numpy_format(const Value& value) {
  const char kind = std::is_class_v<Value> ? 'V' : std::is_unsigned_v<Value> ? 'u' : 'i';
  static_assert(!std::is_floating_point_v<Value>);
  if constexpr (std::is_array_v<Value>)
    return nb::make_tuple(numpy_format(value[0]), std::size(value));
  else if constexpr (requires { value.load(); })
    return numpy_format(value.load());
  else
    return nb::cast(kind + std::to_string(sizeof value));
}

template <class Struct>
void bind_dtype(nb::module_& module, const char* name, const char* names, auto& sample) {
  nb::list formats, offsets;
  for_each_named(names, sample.listed(), [&](const std::string&, auto& field) {
    formats.append(numpy_format(field)), offsets.append(uintptr_t(&field) - uintptr_t(&sample));
  });
  nb::dict dtype;
  dtype["names"] = split(names), dtype["formats"] = formats, dtype["offsets"] = offsets;
  dtype["itemsize"] = sizeof(Struct);
  module.attr(python_name(name).c_str()) = dtype;
}

}  // namespace hm::python
