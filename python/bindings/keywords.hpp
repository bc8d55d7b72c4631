// Fills a C++ options struct from a dict, by name. What the dict lacks keeps the struct's default.
//
//   Keywords(call, given).read("alpha", options.alpha).read("mask", options.mask, "bool").finish();
//
// A value of the usual type is taken here. Any other goes to a method of hotloop._arrays.Call,
// which converts it or words the error.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <concepts>
#include <span>

#include "call.hpp"

namespace hotloop::python {

/// A dict, which the stub calls a Mapping so that a TypedDict passes for one.
class Named : public nb::dict {
  NB_OBJECT(Named, nb::dict, "collections.abc.Mapping[str, object]", PyDict_Check)
};

inline Number number_of(Call& call, const char* name, nb::handle value) {
  if (const Maybe scalar = call.usual_scalar(value)) return scalar->view;
  const nb::object read =
      PyFloat_Check(value.ptr()) ? nb::borrow(value) : call.ask("read_scalar", name, value);
  if (nb::isinstance<Array>(read)) return call.hold(read);
  return nb::cast<double>(read);
}

class [[nodiscard]] Keywords {
 public:
  Keywords(Call& call, const Named& given) : call_(call), given_(given), unread_(given.size()) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; count_ < most && PyDict_Next(given.ptr(), &at, &key, &value) != 0;)
      entries_[count_++] = {text_of(key), value};
  }

  /// Calls `use(value)` if the name is there.
  template <std::invocable<nb::handle> Use>
  [[nodiscard]] Keywords& with(const char* name, Use use) {
    known_.at(known_count_++) = name;
    for (const auto& [key, value] : std::span(entries_).first(count_)) {
      if (key != name) continue;
      --unread_;
      use(value);
    }
    return *this;
  }

  template <class T>
  [[nodiscard]] Keywords& read(const char* name, T& field) {
    return with(name, [&](nb::handle value) { convert(name, value, field); });
  }

  /// `words` name the enumerators, in their order.
  template <class Enum>
  [[nodiscard]] Keywords& read(const char* name, Enum& field,
                               std::initializer_list<const char*> words) {
    return with(name, [&](nb::handle value) {
      const auto* const found = std::ranges::find(words, text_of(value));
      const int place = found != words.end()
                            ? static_cast<int>(found - words.begin())
                            : nb::cast<int>(call_.ask("choice", name, value, std::vector(words)));
      field = static_cast<Enum>(place);
    });
  }

  /// For any array of the user's, or None. `kind` is as for Call's `read_as`.
  [[nodiscard]] Keywords& read(const char* name, std::optional<View>& field, const char* kind) {
    return with(name, [&](nb::handle value) {
      if (!value.is_none()) field = call_.hold(call_.ask("read_option", name, value, kind));
    });
  }

  /// Refuses any name that was not asked for.
  void finish() const {
    if (unread_ > 0)
      call_.ask("keywords", given_, std::vector(known_.begin(), known_.begin() + known_count_));
  }

 private:
  // More than any struct has. They are kept on the stack, since a small call has no time for more.
  static constexpr std::size_t most = 16;

  /// Empty for what is not a string.
  static std::string_view text_of(nb::handle object) {
    std::string_view text;
    return nb::try_cast(object, text) ? text : std::string_view();
  }

  template <class T>
  void convert(const char* name, nb::handle value, T& field) const {
    if (nb::try_cast(value, field, false)) return;
    field = nb::cast<T>(std::same_as<T, bool> ? call_.ask("flag", name, value)
                        : std::integral<T>    ? call_.ask("integer", name, value, 8 * sizeof(T))
                                              : call_.ask("number", name, value));
  }

  template <class T>
  void convert(const char* name, nb::handle value, std::optional<T>& field) const {
    if (!value.is_none()) convert(name, value, field.emplace());
  }

  void convert(const char* name, nb::handle value, Number& field) const {
    field = number_of(call_, name, value);
  }

  /// For an array that Python has read already.
  template <class Void>
  void convert(const char*, nb::handle value, std::optional<BasicView<Void>>& field) const {
    if (!value.is_none()) field = nb::cast<const Array&>(value).view;
  }

  Call& call_;
  const Named& given_;
  std::size_t unread_;
  std::array<std::pair<std::string_view, nb::handle>, most> entries_;
  std::size_t count_ = 0;
  std::array<const char*, most> known_{};
  std::size_t known_count_ = 0;
};

}  // namespace hotloop::python
