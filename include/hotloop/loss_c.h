/* C entry points, for programs that were written against them.
 *
 * Pointers are to contiguous memory on the current CUDA device, and a null stream is the default
 * stream. A call enqueues its work and returns 0; or a positive cudaError_t, which is
 * cudaErrorInvalidValue for a bad size, a null pointer or arrays that overlap; or -1 if there is no
 * CUDA. None allocates. A target outside [0, vocab_size) gives NaN, and no error.
 */
#ifndef HOTLOOP_LOSS_C_H
#define HOTLOOP_LOSS_C_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* loss::log_softmax_nll: the mean loss, and log_probs [batch_seq, vocab_size]. */
int32_t cuda_cross_entropy_forward(const float* logits, const int* targets, float* loss,
                                   float* log_probs, int batch_seq, int vocab_size, void* stream);

/* loss::nll_backward: d_logits = scale * (exp(log_probs) - onehot). */
int32_t cuda_cross_entropy_backward(const float* log_probs, const int* targets, float* d_logits,
                                    int batch_seq, int vocab_size, float scale, void* stream);

/* loss::load_balance. f_counts and p_means are [n_experts]: its `fraction` and `mean_prob`. */
int32_t cuda_aux_loss_forward(const float* router_probs, const int* expert_indices, float* aux_loss,
                              float* f_counts, float* p_means, int batch_seq, int n_experts,
                              int top_k, float alpha, void* stream);

#ifdef __cplusplus
}
#endif

#endif
