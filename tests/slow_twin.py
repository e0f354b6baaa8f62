"""The slow twin of every forward path: one text at a time, with nothing packed, kept or skipped.

It reads a model's and a classifier's tensors, and calls none of their code.
"""

from functools import partial

import torch
from torch.nn import functional as F


def hidden_states(model, x, lora=None):
    """Return the hidden states [T, W] before each block and after the last.

    `lora` is (each block's adapters, the rows that they act on).
    """
    config, length = model.config, len(x)
    weights = {name: tensor.float() for name, tensor in model.state_dict().items()}

    def norm(name, x):
        weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        if config.norm == "layer":
            return F.layer_norm(x, weight.shape, weight, bias, config.norm_eps)
        return (
            x
            / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt()
            * (weight + config.norm_offset)
        )

    def project(layer, name, x):
        key = f"blocks.{layer}.{name}"
        y = F.linear(x, weights[f"{key}.weight"], weights.get(f"{key}.bias"))
        if lora and name in lora[0][layer].down:
            adapter, rows = lora[0][layer], lora[1]
            y[rows] += x[rows] @ adapter.down[name] @ adapter.up[name]
        return y

    def rotate(x, window):
        frequencies = (window and config.window_rope_frequencies) or config.rope_frequencies
        angles = torch.arange(length)[:, None, None] * torch.tensor(frequencies)
        x, rest = x.tensor_split([2 * len(frequencies)], -1)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(
            torch.tensor(config.rope_scale), angles
        )
        return torch.cat([turned.real, turned.imag, rest], -1)

    states = [x + weights["position_embedding.weight"][:length] if config.learned_positions else x]
    for layer in range(config.layers):
        x, block = states[-1], f"blocks.{layer}"
        window = config.window if layer in config.windowed_layers else 0
        heads = project(layer, "qkv", norm(f"{block}.attn_norm", x))
        q, k, v = heads.view(length, -1, config.head_size).split(
            [config.heads, config.kv_heads, config.kv_heads], 1
        )
        if config.qk_norm:
            q, k = norm(f"{block}.q_norm", q), norm(f"{block}.k_norm", k)
        if config.rope_frequencies:
            q, k = rotate(q, window), rotate(k, window)
        k, v = (part.repeat_interleave(config.heads // config.kv_heads, 1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) / config.head_size**0.5 * config.query_scale
        scores += torch.full((length, length), -torch.inf).triu(1)
        scores += torch.full((length, length), -torch.inf).tril(-(window or length))
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
        y = project(layer, "attn_out", attended)
        x = x + (norm(f"{block}.attn_post_norm", y) if config.post_norms else y)
        hidden = project(layer, "mlp_in", norm(f"{block}.mlp_norm", x))
        if config.gated_mlp:
            activation = (
                F.silu if config.activation == "silu" else partial(F.gelu, approximate="tanh")
            )
            hidden = activation(hidden[:, : config.mlp_width]) * hidden[:, config.mlp_width :]
        else:
            hidden = F.gelu(hidden, approximate="tanh")
        y = project(layer, "mlp_out", hidden)
        states.append(x + (norm(f"{block}.mlp_post_norm", y) if config.post_norms else y))
    return states


@torch.no_grad()
def slow_logits(base, classifier, text, *, exits=True):
    """A tuned body is merged first, so this is also the body that the gate tests."""
    spec, model = classifier.spec, base.model.with_weights(classifier.tuned_weights(base.model))
    x, lora = model.token_embedding.weight[list(text)].float() * model.config.embedding_scale, None
    if spec.method == "readout":
        x, lora = torch.cat([x, classifier.token[None]]), (classifier.adapters, slice(-1, None))
    states = hidden_states(model, x, lora)
    if not classifier.pool_head:
        return classifier.out_head(model.final_norm(states[-1][-1]))
    states = [F.layer_norm(state, state.shape[1:]) for state in states]

    def pooled(depth):
        means = [states[at][1 : len(text)].mean(0) for at in spec.mean_at if at <= depth]
        return means + [states[at][len(text) - 1] for at in spec.last_at if at <= depth]

    logits = classifier.out_head(states[-1][-1])
    logits += classifier.pool_head(torch.cat(pooled(spec.depth)))
    if spec.ngram_buckets:
        pairs = [(text[at] + 1) * 1_000_003 + text[at + 1] for at in range(len(text) - 1)]
        buckets = {ngram % spec.ngram_buckets for ngram in [*text, *pairs]}
        logits += sum(classifier.ngram_head.weight[at] for at in buckets) / len(buckets) ** 0.5
    for one in reversed(spec.exits) if exits else ():
        token = [states[one.depth][-1]] if lora and one.depth else []
        early, share = classifier.exits[str(one.depth)](torch.cat(pooled(one.depth) + token)[None])
        logits = logits.lerp(early[0], share[0])
    return logits
