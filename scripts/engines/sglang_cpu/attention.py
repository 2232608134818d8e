"""The kernels behind SGLang's CPU attention backend and its speculation, in PyTorch. Drafts are chains, not trees."""

import torch


def _attend(q, keys, values, slots, lengths, scaling, window, sinks) -> torch.Tensor:
    """`q` is [requests, queries, heads, size], and ends each request's `lengths` tokens, which lie at `slots`."""
    slots = slots[:, : lengths.max()].long()
    position = lengths[:, None] + torch.arange(-q.shape[1], 0)
    back = position[..., None] - torch.arange(slots.shape[1])
    seen = (back >= 0) & (back < window) if window > 0 else back >= 0
    k, v = (x[slots].float().nan_to_num() for x in (keys, values))
    scores = torch.einsum("rqghd,rkgd->rqghk", q.float().unflatten(2, (k.shape[2], -1)), k) * scaling
    scores = scores.masked_fill(~seen[:, :, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(k.shape[2], -1, 1))
    return torch.einsum("rqghk,rkgd->rqghd", (scores - total).exp(), v).flatten(2, 3)


def extend_attention_cpu(q, k, v, out, keys, values, k_scale, v_scale, table, rows, lengths, counts, starts, *more):
    """Without a prefix it reads `k` and `v` and not the cache, as the real one does for the new tokens."""
    _, scaling, _, _, window, _, sinks, _, _ = more
    for row, length, count, start in zip(rows, lengths[:, None], counts.tolist(), starts.tolist(), strict=True):
        new = slice(start, start + count)
        if length == count:
            held, scales = (k[new], v[new], torch.arange(count)[None]), (1, 1)
            held = (held[0].reshape(count, -1, q.shape[-1]), held[1].reshape(count, -1, out.shape[-1]), held[2])
        else:
            held, scales = (keys, values, table[row, None]), _scales(keys, k_scale, v_scale)
        out[new] = _attend(q[None, new], *held, length, scaling * scales[0], window, sinks)[0] * scales[1]


def decode_attention_cpu(q, keys, values, k_scale, v_scale, out, k, v, place, _, table, rows, lengths, scaling, *more):
    _, _, window, _, sinks = more
    if k is not None:
        keys[place] = k.reshape(-1, *keys.shape[1:]).to(keys.dtype)
        values[place] = v.reshape(-1, *values.shape[1:]).to(values.dtype)
    k_scale, v_scale = _scales(keys, k_scale, v_scale)
    out[:] = _attend(q[:, None], keys, values, table[rows], lengths, scaling * k_scale, window, sinks)[:, 0] * v_scale


def _scales(keys: torch.Tensor, k_scale: float, v_scale: float) -> tuple[float, float]:
    return (k_scale, v_scale) if keys.itemsize == 1 else (1, 1)


def _spans(table, starts, ends) -> torch.Tensor:
    columns = torch.arange(table.shape[1])
    return (columns >= starts[:, None]) & (columns < ends[:, None])


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    chosen, columns = _spans(table, starts, ends).nonzero(as_tuple=True)
    table[rows[chosen], columns] = slots[: len(columns)].to(table.dtype)


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _):
    found = table[rows][_spans(table, starts, ends)]
    slots[: len(found)] = found


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, slots, width, topk, steps):
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + topk * steps, slots, width)


def build_draft_decode_metadata_cpu(table, rows, *_):
    return table[rows]


def fill_bonus_tokens_cpu(accepted, counts, bonus, stride):
    bonus[:] = accepted.view(-1, stride)[torch.arange(len(counts)), counts - 1]


def build_tree_kernel_efficient_cpu(parents, scores, lengths, mask, positions, index, children, siblings, *sizes):
    topk, _, size, _ = sizes
    assert topk == 1
    positions[:] = (lengths[:, None] + torch.arange(size)).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    children[:], siblings[:] = torch.tensor([*range(1, size), -1]), -1


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accept_token_num[:] = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    kept = torch.arange(candidates.shape[1]) <= accept_token_num[:, None]
    accept_index[kept] = retrive_index[kept].to(accept_index.dtype)
    predicts[retrive_index[kept]] = target_predict[kept].to(predicts.dtype)
