#include "hotloop/lbfgs.hpp"

#include <nanobind/stl/pair.h>

#include "bindings.hpp"
#include "hotloop/lbfgs/functor.hpp"
#include "hotloop/lbfgs/shifted.hpp"

namespace hotloop::python {

template <>
struct ArraysIn<lbfgs::detail::Compiled> {
  static void of(const auto&, auto) {}
};

template <>
struct ArraysIn<lbfgs::Options> {
  static void of(auto& options, auto visit) {
    visit(options.lower, options.upper, options.scale, options.sizes);
  }
};

template <>
struct ArraysIn<lbfgs::Result> {
  static void of(auto& result, auto visit) {
    visit(result.x, result.fun, result.grad_norm, result.status, result.iterations,
          result.evaluations);
  }
};

namespace {

// These are read once, and serve several bindings.
struct SolverOptions {
  Named given;  // Keeps the arrays alive.
  lbfgs::Options options;

  SolverOptions(const Named& given, Call& call) : given(given) {
    Keywords(call, given)
        .read("history", options.history)
        .read("gtol", options.gtol)
        .read("ftol", options.ftol)
        .read("xtol", options.xtol)
        .read("max_iter", options.max_iter)
        .read("lower", options.lower)
        .read("upper", options.upper)
        .read("scale", options.scale)
        .read("sizes", options.sizes)
        .read("line_search", options.line_search, {"wolfe", "parallel", "none"})
        .read("step_lengths", options.step_lengths)
        .read("step", options.step)
        .read("max_step", options.max_step)
        .read("verify", options.verify)
        .finish();
  }
};

lbfgs::Result result_of(const Arrays& outputs) {
  return {outputs.at(0), outputs.at(1), outputs.at(2), outputs.at(3), outputs.at(4), outputs.at(5)};
}

// For the package to copy from at once; it keeps nothing alive.
Array lent(const View& x) {
  return {{const_cast<void*>(x.data), x.dtype, x.shape, x.strides, x.device}, {}};
}

void minimize(const nb::callable& evaluate, const Array& x0, const Arrays& outputs,
              const SolverOptions& given, Call& call) {
  nb::object latest;  // Keeps f and g alive until the next evaluation.
  const auto function = [&](const View& x) {
    const WithGil lock;
    latest = invoke(evaluate, nb::cast(lent(x)));
    const auto [f, g] = nb::cast<std::pair<Array, Array>>(latest);
    return lbfgs::Evaluation{f.view, g.view};
  };
  call.run([&](const Context& context) {
    lbfgs::minimize(function, x0, result_of(outputs), given.options, context);
  });
}

void bind_history(nb::module_& module) {
  nb::class_<lbfgs::History>(module, "History")
      .def("__init__",
           [](lbfgs::History* self, const Array& x0, const Array& g0, const Named& given,
              Call& call) {
             lbfgs::HistoryOptions options;
             Keywords(call, given)
                 .read("history", options.history)
                 .read("min_curvature", options.min_curvature)
                 .finish();
             call.run([&](const Context& context) {
               new (self) lbfgs::History(x0.view, g0.view, options, context);
             });
           })
      .def("step", [](lbfgs::History& self, const Array& x, const Array& g, const Array& d,
                      Call& call) { call.perform(&lbfgs::History::step, self, x, g, d); })
      .def("reset",
           [](lbfgs::History& self, const Array& x, const Array& g, const Maybe& mask, Call& call) {
             call.perform(&lbfgs::History::reset, self, x, g, view_of(mask));
           });
}

void bind_solver(nb::module_& module) {
  using lbfgs::Solver;
  nb::class_<SolverOptions>(module, "SolverOptions").def(nb::init<const Named&, Call&>());
  nb::class_<Solver>(module, "Solver")
      .def("__init__",
           [](Solver* self, const Array& x0, const SolverOptions& given, const Array& done,
              Call& call) {
             call.run([&](const Context& context) {
               new (self) Solver(x0.view, given.options, context, done.view);
             });
           })
      .def("ask", [](const Solver& self) { return lent(self.ask()); })
      .def("tell", [](Solver& self, const Array& f, const Array& g,
                      Call& call) { call.perform(&Solver::tell, self, f, g); })
      .def("reset", [](Solver& self, const Array& x0, const Maybe& mask,
                       Call& call) { call.perform(&Solver::reset, self, x0, view_of(mask)); })
      .def("result", [](const Solver& self, const Arrays& outputs, Call& call) {
        call.perform(&Solver::result, self, result_of(outputs));
      });
  module.def("minimize", minimize);
}

// What lbfgs.Objective needs. It compiles; these load and run.
void bind_objective(nb::module_& module) {
  namespace detail = lbfgs::detail;
  // Checks the request before any time goes on compiling, and says which kernel it needs.
  module.def("plan_whole_solves",
             [](const Array& x0, const Arrays& outputs, const SolverOptions& given) {
               lbfgs::functor_workspace(x0.view, result_of(outputs), given.options);
               return detail::LaneLayout(static_cast<int>(x0.view.shape[1]))
                   .fits_on_chip(given.options.history, size_of(x0.view.dtype));
             });
  module.def("minimize_whole", [](std::uintptr_t entry, const Array& x0, const Maybe& data,
                                  const Arrays& outputs, const SolverOptions& given, Call& call) {
    static const char functor = 0;  // The compiled one has no members.
    detail::Compiled compiled{x0.view.dtype, static_cast<int>(x0.view.shape[1]), &functor};
    // NOLINTBEGIN(performance-no-int-to-ptr): ctypes hands out addresses as integers.
    compiled.cpu = reinterpret_cast<detail::Compiled::Cpu>(entry);
    compiled.on_chip = compiled.off_chip = reinterpret_cast<const void*>(entry);
    // NOLINTEND(performance-no-int-to-ptr)
    call.submit(detail::minimize, compiled, x0, view_of(data), result_of(outputs), given.options);
  });
}

void bind_shifted(nb::module_& module) {
  namespace shifted = lbfgs::shifted;
  module.def("shifted_update", [](const Arrays& a, Call& call) {
    call.perform(shifted::update, a.at(0), a.at(1), a.at(2), a.at(3), a.at(4), a.at(5), a.at(6));
  });
  module.def("shifted_direction", [](const Arrays& a, double epsilon, Call& call) {
    call.perform(shifted::direction, a.at(0), a.at(1), a.at(2), a.at(3), a.at(4), epsilon);
  });
  module.def("shifted_step", [](const Arrays& a, double epsilon, bool stable, Call& call) {
    call.perform(shifted::step, a.at(0), a.at(1), a.at(2), a.at(3), a.at(4), a.at(5), a.at(6),
                 a.at(7), epsilon, stable);
  });
  module.def("shifted_push_rho", [](const Arrays& a, Call& call) {
    call.perform(shifted::push_rho, a.at(0), a.at(1), a.at(2), a.at(3));
  });
}

}  // namespace

void bind_lbfgs(nb::module_& module) {
  bind_history(module);
  bind_solver(module);
  bind_objective(module);
  bind_shifted(module);
}

}  // namespace hotloop::python
