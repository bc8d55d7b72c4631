"""Random layers, targets and losses for the tests of a model's head."""


def layer(torch, device, dtype, tokens, width, classes):
    """Its logits have a deviation of about 2."""
    dtype = getattr(torch, dtype)
    sizes = {(tokens, width): 1, (classes, width): 2 / width**0.5, (classes,): 0.5}
    return [(torch.randn(n, device=device) * size).to(dtype) for n, size in sizes.items()]


def some_ignored(torch, device, tokens, classes):
    targets = torch.randint(classes, (tokens,), device=device)
    targets[-1] = classes - 1
    return targets.masked_fill(torch.arange(tokens, device=device) % 5 == 1, -100)


def three_losses(ht, hidden, weight, teacher, targets, budget):
    out = ht.linear_log_probs(hidden, weight, targets, entropy=True, memory_budget=budget)
    return (
        ht.linear_cross_entropy(hidden, weight, targets, None, budget, skip_ignored=True)
        + (out.entropy * ~out.is_top - out.log_prob).mean()
        + ht.linear_divergence(hidden, weight, *teacher, beta=0.5, memory_budget=budget)
    )
