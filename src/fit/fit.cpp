#include <utility>

#include "core/call.hpp"
#include "fit/fits.hpp"

namespace hotloop::fit {
namespace {

using detail::Element;
using detail::Operand;

constexpr const char* operation = "fit.curve_fit";
// The solver counts in its own type, and float32 holds every whole number up to here.
constexpr int most_iterations = 10'000'000;

Element element_of(DType dtype) {
  const bool is_integer = dtype <= DType::uint64;
  const int place =
      static_cast<int>(dtype) - static_cast<int>(is_integer ? DType::int8 : DType::float16);
  if (dtype == DType::boolean) return Element::u8;
  return static_cast<Element>(place + static_cast<int>(is_integer ? Element::i8 : Element::f16));
}

// Describes the arrays of a call, all of which have y's batch axes or broadcast to them.
class Operands {
 public:
  Operands(Call& call, const View& y) : call_(call), batch_(y.shape.first(y.rank() - 1)) {}

  /// A value for each of `length` things of a fit.
  void reads(const char* name, const View& view, int64_t length, Operand& operand) {
    Dims shape = batch_;
    shape.push_back(length);
    const int missing = shape.size() - view.rank();
    Dims strides = shape;
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int64_t extent = axis >= missing && missing >= 0 ? view.shape[axis - missing] : 1;
      if (missing < 0 || (extent != 1 && extent != shape[axis]))
        call_.fail(name, " must broadcast to ", shape, ", got ", view.shape);
      strides[axis] = extent == 1 ? 0 : view.strides[axis - missing];
    }
    add({view.data, view.dtype, shape, strides}, operand);
  }

  void reads_stream(const char* name, const View& view, int64_t points, Operand& operand) {
    const DType dtype = call_.reads(name, view).view.dtype;
    if (is_floating(dtype) && (dtype < DType::float16 || dtype > DType::float64))
      call_.fail<TypeError>(name, " must hold integers, or real numbers of 16 bits or more, got ",
                            dtype);
    reads(name, view, points, operand);
  }

  void writes(const char* name, const MutableView& view, DType dtype, const Dims& own,
              Operand& operand) {
    Dims shape = batch_;
    for (const int64_t extent : own) shape.push_back(extent);
    add(call_.writes(name, view).dtype({dtype}).shape(shape).view, operand);
  }

  /// Merges the batch axes that are evenly spaced in every array.
  detail::Batch merge() const {
    detail::Batch batch{batch_.product(), 0, {}};
    const std::span all(operands_, count_);
    for (int axis = 0; axis < batch_.size(); ++axis) {
      const int64_t extent = batch_[batch_.size() - 1 - axis];
      bool continues = batch.axes > 0;
      for (const Operand* each : all) {
        const int last = batch.axes - 1;
        continues = continues &&
                    each->batch_strides[axis] == each->batch_strides[last] * batch.extents[last];
      }
      const bool is_kept = extent > 1 && !continues;
      for (Operand* each : all) {
        const long long stride = std::exchange(each->batch_strides[axis], 0);
        if (is_kept) each->batch_strides[batch.axes] = stride;
      }
      if (is_kept) batch.extents[batch.axes++] = extent;
      if (continues) batch.extents[batch.axes - 1] *= extent;
    }
    return batch;
  }

 private:
  void add(const View& view, Operand& operand) {
    const int bytes = size_of(view.dtype), axes = batch_.size();
    operand.data = static_cast<char*>(const_cast<void*>(view.data));
    operand.type = element_of(view.dtype);
    operand.stride = view.rank() > axes ? view.strides[axes] * bytes : 0;
    for (int axis = 0; axis < axes; ++axis)
      operand.batch_strides[axis] = view.strides[axes - 1 - axis] * bytes;
    operands_[count_++] = &operand;
  }

  Call& call_;
  Dims batch_;
  Operand* operands_[detail::most_predictors + 16];
  std::size_t count_ = 0;
};

void check_options(const Call& call, int n, const Options& options, detail::Job& job) {
  if (options.loss < Loss::squares || options.loss > Loss::cauchy)
    call.fail("loss must be squares, poisson, huber or cauchy, got ",
              static_cast<int>(options.loss));
  if (options.loss == Loss::poisson && options.sigma)
    call.fail("sigma does not go with the loss 'poisson', whose variance is the model's value");
  if (!(options.loss_scale > 0) || !is_finite(options.loss_scale))
    call.fail("loss_scale must be positive and finite, got ", options.loss_scale);
  if (options.max_iter < 0 || options.max_iter > most_iterations)
    call.fail("max_iter must be from 0 to ", most_iterations, ", got ", options.max_iter);
  if (uint64_t{options.fixed} >> n != 0)
    call.fail("fixed has a bit set past the ", n, " parameters");
  job.features = {.loss = options.loss,
                  .weighted = options.sigma || options.mask,
                  .masked = options.mask.has_value(),
                  .bounded = options.lower || options.upper,
                  .fixes = options.fixed != 0};
  job.max_iter = options.max_iter;
  job.fixed = options.fixed;
  job.absolute_sigma = options.absolute_sigma;
  job.loss_scale = options.loss_scale;
}

// A model with no parameters yet takes its number and type from p0.
Fits check(Call& call, detail::Compiled& model, std::span<const View> x, const View& y,
           const View& p0, const Result& result, const Options& options) {
  Argument{operation, "y", y}.rank(1, max_rank - 1, "[..., points]");
  const int64_t points = y.shape.back();
  Fits fits{model, static_cast<int>(x.size()), {}};
  detail::Job& job = fits.job;
  Operands operands(call, y);
  operands.reads_stream("y", y, points, job.y);

  const Argument& start = call.reads("p0", p0).dtype({DType::float32, DType::float64});
  const int64_t n = start.rank(1, max_rank, "[..., parameters]").view.shape.back();
  if (n < 1 || n > detail::most_parameters)
    call.fail("p0 must have from 1 to ", detail::most_parameters, " parameters, got ", p0.shape);
  if (model.n == 0) model.n = static_cast<int>(n), model.value_bytes = size_of(p0.dtype);
  start.dtype({model.value_bytes == 4 ? DType::float32 : DType::float64});
  if (n != model.n) call.fail("p0 must have the model's ", model.n, " parameters, got ", p0.shape);
  operands.reads("p0", p0, n, job.p0);

  if (x.size() > detail::most_predictors)
    call.fail("a model may have ", detail::most_predictors, " predictors, got ", x.size());
  for (std::size_t k = 0; k < x.size(); ++k) operands.reads_stream("x", x[k], points, job.x[k]);
  if (options.sigma) operands.reads_stream("sigma", *options.sigma, points, job.sigma);
  const auto reads = [&](const char* name, const std::optional<View>& given, DType dtype,
                         int64_t length, Operand& operand) {
    if (given) operands.reads(name, call.reads(name, *given).dtype({dtype}).view, length, operand);
  };
  reads("mask", options.mask, DType::boolean, points, job.mask);
  reads("lower", options.lower, p0.dtype, n, job.lower);
  reads("upper", options.upper, p0.dtype, n, job.upper);

  operands.writes("params", result.params, p0.dtype, {n}, job.params);
  operands.writes("errors", result.errors, p0.dtype, {n}, job.errors);
  operands.writes("at_bound", result.at_bound, DType::boolean, {n}, job.at_bound);
  operands.writes("covariance", result.covariance, p0.dtype, {n, n}, job.covariance);
  operands.writes("cost", result.cost, p0.dtype, {}, job.cost);
  operands.writes("status", result.status, DType::int32, {}, job.status);
  operands.writes("iterations", result.iterations, DType::int32, {}, job.iterations);
  job.covariance_stride = result.covariance.strides.back() * model.value_bytes;
  job.batch = operands.merge();
  job.points = points;
  check_options(call, model.n, options, job);
  return fits;
}

}  // namespace

void detail::curve_fit(const Compiled& model, std::span<const View> x, const View& y,
                       const View& p0, const Result& result, const Options& options,
                       const Context& context) {
  Call call(operation);
  Compiled own = model;
  const Fits fits = check(call, own, x, y, p0, result, options);
  if (y.device.is_cuda() && model.gpu[0] == nullptr)
    call.fail("the model was not compiled for ", y.device, "; a GPU needs it in a .cu file");
  call.run(context, fits);
}

std::size_t curve_fit_workspace(std::span<const View> x, const View& y, const View& p0,
                                const Result& result, const Options& options) {
  Call call(operation);
  detail::Compiled model{0, 0, nullptr};
  return call.workspace_bytes(check(call, model, x, y, p0, result, options));
}

}  // namespace hotloop::fit
