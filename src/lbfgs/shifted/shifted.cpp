#include "hotloop/lbfgs/shifted.hpp"

#include "lbfgs/request.hpp"
#include "lbfgs/shifted/shifted.hpp"

namespace hotloop::lbfgs::shifted {
namespace {

// Builds a job from its arguments. One that comes as a MutableView is written.
class Checker {
 public:
  Shift job;

  Checker(const char* operation, Shift::Task task, const char* name, const View& g)
      : job{task}, call_(operation) {
    call_.reads(name, g)
        .dtype({DType::float32, DType::float64})
        .rank(2, "[batch, n]")
        .contiguous_rows();
    job.dtype = g.dtype;
    job.count = g.shape[0];
    job.n = g.shape[1];
    job.g = table_of(g);
  }

  template <class Array>
  detail::Table rows(const char* name, const Array& array) {
    return table_of(add(name, array).shape({job.count, job.n}).contiguous_rows().view);
  }

  detail::Table column(const char* name, const MutableView& array) {
    return table_of(
        add(name, array).shape(array.rank() == 2 ? Dims{job.count, 1} : Dims{job.count}).view);
  }

  template <class Array>
  void rho(const Array& array) {
    const Argument& argument = add("rho", array).rank(2, 3, "[m, batch] or [m, batch, 1]");
    const int64_t m = array.shape[0];
    argument.shape(array.rank() == 3 ? Dims{m, job.count, 1} : Dims{m, job.count});
    if (m < 1 || m > detail::longest_history)
      call_.fail("rho must have from 1 to ", detail::longest_history, " slots, got ", m);
    job.history = static_cast<int>(m);
    job.rho = buffers_of(array);
  }

  template <class Array>
  void pairs(const Array& rho_array, const Array& Y, const Array& S) {
    rho(rho_array);
    const Dims shape{job.history, job.count, job.n};
    job.y = buffers_of(add("Y", Y).shape(shape).contiguous_rows().view);
    job.s = buffers_of(add("S", S).shape(shape).contiguous_rows().view);
  }

  void points(const View& x, const MutableView& x_prev, const MutableView& g_prev) {
    job.x = rows("x", x);
    job.x_prev = rows("x_prev", x_prev);
    job.g_prev = rows("g_prev", g_prev);
  }

  void direction(const MutableView& d, double epsilon) {
    job.d = rows("d", d);
    if (!is_finite(epsilon)) call_.fail("epsilon must be finite, got ", epsilon);
    job.epsilon = epsilon;
  }

  void run(const Context& context) {
    job.may_take_memory = context.workspace.data != nullptr
                              ? context.workspace.bytes >= call_.workspace_bytes(job)
                              : static_cast<bool>(context.allocate);
    call_.run(context, job);
  }

 private:
  static Buffers buffers_of(const View& view) {
    return {{const_cast<void*>(view.data), view.strides[1], 1}, view.strides[0]};
  }

  const Argument& add(const char* name, const View& view) {
    return call_.reads(name, view).dtype({job.dtype});
  }
  const Argument& add(const char* name, const MutableView& view) {
    return call_.writes(name, view).dtype({job.dtype});
  }

  Call call_;
};

}  // namespace

void update(const MutableView& rho, const MutableView& Y, const MutableView& S, const View& x,
            const View& g, const MutableView& x_prev, const MutableView& g_prev,
            const Context& context) {
  Checker checker("lbfgs.shifted.update", Shift::Task::update, "g", g);
  checker.pairs(rho, Y, S);
  checker.points(x, x_prev, g_prev);
  checker.run(context);
}

void direction(const MutableView& d, const View& rho, const View& Y, const View& S, const View& g,
               double epsilon, const Context& context) {
  Checker checker("lbfgs.shifted.direction", Shift::Task::direction, "g", g);
  checker.pairs(rho, Y, S);
  checker.direction(d, epsilon);
  checker.run(context);
}

void step(const MutableView& d, const MutableView& rho, const MutableView& Y, const MutableView& S,
          const View& x, const View& g, const MutableView& x_prev, const MutableView& g_prev,
          double epsilon, bool stable, const Context& context) {
  Checker checker("lbfgs.shifted.step", Shift::Task::step, "g", g);
  checker.pairs(rho, Y, S);
  checker.points(x, x_prev, g_prev);
  checker.direction(d, epsilon);
  checker.job.stable = stable;
  checker.run(context);
}

void push_rho(const MutableView& out, const MutableView& rho, const View& a, const View& b,
              const Context& context) {
  Checker checker("lbfgs.shifted.push_rho", Shift::Task::push_rho, "a", a);
  checker.job.x = checker.rows("b", b);
  checker.rho(rho);
  checker.job.d = checker.column("out", out);
  checker.run(context);
}

}  // namespace hotloop::lbfgs::shifted
