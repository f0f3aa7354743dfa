"""Paged attention. In a page, each KV head has its keys as [head_dim, PAGE_SIZE], so that scores vectorise over
positions, and then its values as [PAGE_SIZE, head_dim]. There, head_dim is padded to whole vectors."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.model_core.backends.cpu.compiler import Arguments, Function, in_tiles, inlined
from tokenmill.model_core.backends.cpu.functions import exp
from tokenmill.model_core.backends.cpu.isa import FLOAT_TILE_ROWS, PANEL
from tokenmill.model_core.backends.cpu.matmul import add_products
from tokenmill.model_core.backends.cpu.rows import norm_terms
from tokenmill.model_core.backends.cpu.spans import CACHE_LINE, Span, element_bytes, length, prefetch
from tokenmill.model_core.backends.cpu.team import own_scratch
from tokenmill.model_core.backends.cpu.tiles import (
    Tile,
    column,
    fma,
    full,
    keep_lanes,
    load,
    load_rows,
    maximum,
    minimum,
    peak,
    store,
    store_columns,
    total,
)
from tokenmill.model_core.backends.protocol import PAGE_SIZE

# Consecutive rows of one sequence, within one page.
STRETCH = np.dtype([("first", np.int32), ("count", np.int32)])
STRETCH_ROWS = 8
TILE_QUERIES = FLOAT_TILE_ROWS[0]
_FLOAT16_MAX = 65504.0
_LANES = 16
_TILE_HEADS = (3, 2, 1)


def head_size(head_dim: int) -> int:
    """The values that one KV head has in a page."""
    return 2 * PAGE_SIZE * (head_dim + -head_dim % _LANES)


_head_size = inlined(head_size)


class Heads(NamedTuple):
    """What both kernels share. A query is a row and one of the `group` heads that read the same KV head."""

    rows: Span
    stretches: Span
    kv_heads: int
    group: int
    head_dim: int
    queries: Span  # [kv_heads, most_rows, group, head_stride], normalised, rotated and scaled
    most_rows: int
    head_stride: int
    cache: Span  # from this layer's part of page 0 on
    page_stride: int
    page_table: Span
    pages_per_slot: int


class Projection(NamedTuple):
    heads: Heads
    qkv: Span
    qkv_stride: int
    query_gain: Span  # empty without QK-norm
    key_gain: Span
    eps: float
    cos: Span  # [context, angle_stride]; empty without RoPE
    sin: Span
    angle_stride: int
    keys: Span  # [threads, STRETCH_ROWS, head_stride]


@inlined
def _position_head(a: Projection, source: Span, gain: Span, position: int, scale: float, out: Span) -> None:
    size, half = a.heads.head_dim, a.heads.head_dim // 2
    if length(gain):
        scale *= norm_terms(source, size, False, a.eps)[1]
    if not length(a.cos):
        for at in range(0, size, _LANES):
            x = load(source + at, _LANES) * scale
            store(out + at, x * load(gain + at, _LANES) if length(gain) else x)
        return
    # Downwards, and low before high, so that the last vector's overhang lands where a later store replaces it.
    for at in range((half - 1) // _LANES * _LANES, -1, -_LANES):
        low, high = load(source + at, _LANES) * scale, load(source + (half + at), _LANES) * scale
        if length(gain):
            low, high = low * load(gain + at, _LANES), high * load(gain + (half + at), _LANES)
        angle = position * a.angle_stride + at
        cos, sin = load(a.cos + angle, _LANES), load(a.sin + angle, _LANES)
        store(out + at, low * cos - high * sin)
        store(out + (half + at), fma(high, cos, low * sin))


@inlined
def _in_range(x: Tile, cache: Span) -> Tile:
    return maximum(minimum(x, _FLOAT16_MAX), -_FLOAT16_MAX) if element_bytes(cache) == 2 else x


@inlined
def _key_tile(rows: int, first: int, arguments: Any) -> None:
    keys, stride, size, out = arguments
    for at in range(0, size, _LANES):
        tile = load_rows(keys + (first * stride + at), stride, rows, _LANES)
        store_columns(out + (at * PAGE_SIZE + first), _in_range(tile, out), PAGE_SIZE)


_store_keys = in_tiles(_key_tile, (STRETCH_ROWS, 1))


def store_heads(arguments: Arguments, first: int, count: int, first_head: int, end_head: int, thread: int) -> None:
    """Lay out the queries, and write keys and values to their pages."""
    a = arguments[0]
    h, size, keys = a.heads, a.heads.head_dim, own_scratch(a.keys, thread)
    query_scale, half = np.float32(1 / np.sqrt(size)), _head_size(size) // 2
    for index in range(first, first + count):
        origin, rows = h.stretches[index].first, np.int64(h.stretches[index].count)
        position, table = h.rows[origin].position, h.page_table + h.rows[origin].slot * h.pages_per_slot
        page, offset = table[position // PAGE_SIZE], position % PAGE_SIZE
        for head in range(first_head, end_head):
            cache = h.cache + (page * h.page_stride + 2 * head * half)
            for later in range(rows):
                qkv, here = a.qkv + (origin + later) * a.qkv_stride, position + later
                queries = h.queries + (head * h.most_rows + origin + later) * h.group * h.head_stride
                for member in range(h.group):
                    query = qkv + (head * h.group + member) * size
                    _position_head(a, query, a.query_gain, here, query_scale, queries + member * h.head_stride)
                key = qkv + (h.kv_heads * h.group + head) * size
                _position_head(a, key, a.key_gain, here, np.float32(1), keys + later * h.head_stride)
                value, out = key + h.kv_heads * size, cache + (half + (offset + later) * (half // PAGE_SIZE))
                for at in range(0, size, _LANES):
                    store(out + at, _in_range(load(value + at, _LANES), out))
            _store_keys(0, rows, (keys, h.head_stride, size, cache + offset))


class Attention(NamedTuple):
    heads: Heads
    window: int
    scores: Span  # [threads, TILE_QUERIES, score_stride]
    score_stride: int
    mixed: Span  # [threads, TILE_QUERIES, head_stride]
    out: Span
    out_stride: int


class _Pages(NamedTuple):
    """Positions `begin` to `end` of one KV head, from the start of a page."""

    keys: Span  # in page 0
    table: Span
    stride: int
    head_dim: int
    begin: int
    end: int


def _tiles(add: Function, sizes: tuple[int, ...], heads_per_row: int) -> tuple[Function, Function]:
    """Functions that score a tile of queries, and mix their values. Each prefetches a page ahead."""

    def score(rows: int, first: int, arguments: Any) -> None:
        p, queries, query_stride, scores, stride = arguments
        half, unit, last = _head_size(p.head_dim) // 2, element_bytes(p.keys), (p.end - 1) // PAGE_SIZE
        keys, x = p.keys + first * heads_per_row * 2 * half, queries + first * query_stride
        for at in range(p.begin, p.end, PANEL):
            page, lane = at // PAGE_SIZE, at % PAGE_SIZE
            # After the last keys come the first values.
            upcoming = keys + p.table[page + 1 if page < last else p.begin // PAGE_SIZE] * p.stride
            hint = upcoming, (lane * p.head_dim + (page == last) * half) * unit, PANEL * unit
            here, zeros = keys + (p.table[page] * p.stride + lane), full(0.0, rows, PANEL)
            tile = add(rows, zeros, x, query_stride, here, PAGE_SIZE, 2 * half, p.head_dim, hint)
            store(scores + (first * stride + at), tile, stride)

    def mix(rows: int, first: int, arguments: Any) -> None:
        p, mixed, mixed_stride, scores, stride = arguments
        half, unit, last = _head_size(p.head_dim) // 2, element_bytes(p.keys), (p.end - 1) // PAGE_SIZE
        values, width = p.keys + (first * heads_per_row * 2 + 1) * half, half // PAGE_SIZE
        for page in range(p.begin // PAGE_SIZE, last + 1):
            at = page * PAGE_SIZE
            # After the last values come the next heads' first keys.
            upcoming = values + p.table[page + 1 if page < last else p.begin // PAGE_SIZE] * p.stride
            upcoming = upcoming + (page == last) * (2 * max(rows * heads_per_row, 1) - 1) * half
            for lane in range(0, p.head_dim, PANEL):
                out, x = mixed + (first * mixed_stride + lane), scores + (first * stride + at)
                sums = full(0.0, rows, PANEL) if at == p.begin else load_rows(out, mixed_stride, rows, PANEL)
                here, depth = values + (p.table[page] * p.stride + lane), min(p.end - at, PAGE_SIZE)
                hint = upcoming, lane * unit, width * unit
                store(out, add(rows, sums, x, stride, here, width, 2 * half, depth, hint), mixed_stride)

    return in_tiles(inlined(score), sizes), in_tiles(inlined(mix), sizes)


@inlined
def _add_shared(
    rows: int, sums: Tile, x: Span, x_stride: int, w: Span, w_stride: int, apart: int, depth: int, hint: Any
) -> Tile:
    return add_products(rows, sums, x, x_stride, w, w_stride, depth, hint)


@inlined
def _add_apart(
    rows: int, sums: Tile, x: Span, x_stride: int, w: Span, w_stride: int, apart: int, depth: int, hint: Any
) -> Tile:
    """Each row has its own `w`. A lone query's sum would wait on itself; several heads' sums run side by side."""
    ahead, byte, step = hint
    for at in range(depth):
        for row in range(rows):
            for line in range(0, PANEL * element_bytes(w), CACHE_LINE):
                prefetch(ahead, byte + at * step + row * apart * element_bytes(w) + line)
        sums = fma(column(x + at, x_stride, rows, PANEL), load_rows(w + at * w_stride, apart, rows, PANEL), sums)
    return sums


_score, _mix = _tiles(_add_shared, FLOAT_TILE_ROWS, 0)
_score_heads, _mix_heads = _tiles(_add_apart, _TILE_HEADS, 1)


@inlined
def _soften(scores: Span, begin: int, end: int, low: int, high: int) -> np.float32:
    """Turn scores low..high - 1 into unnormalised weights and the rest into exact zeros. Returns their sum."""
    for at in range(begin, low, PAGE_SIZE):
        store(scores + at, keep_lanes(load(scores + at, PAGE_SIZE), low - at, PAGE_SIZE, -np.inf))
    for at in range(high // PAGE_SIZE * PAGE_SIZE, end, PAGE_SIZE):
        store(scores + at, keep_lanes(load(scores + at, PAGE_SIZE), 0, high - at, -np.inf))
    peaks, sums = full(-np.inf, 1, PAGE_SIZE), full(0.0, 1, PAGE_SIZE)
    for at in range(begin, end, PAGE_SIZE):
        peaks = maximum(load(scores + at, PAGE_SIZE), peaks)
    best = peak(peaks)
    for at in range(begin, end, PAGE_SIZE):
        weights = exp(load(scores + at, PAGE_SIZE) - best)
        store(scores + at, weights)
        sums = sums + weights
    return total(sums)


def attend(arguments: Arguments, first: int, count: int, first_head: int, end_head: int, thread: int) -> None:
    a = arguments[0]
    h, stride, size = a.heads, a.score_stride, a.heads.head_dim
    scores, mixed = own_scratch(a.scores, thread), own_scratch(a.mixed, thread)
    for index in range(first, first + count):
        row, queries = h.stretches[index].first, h.stretches[index].count * h.group
        table, origin = h.page_table + h.rows[row].slot * h.pages_per_slot, h.rows[row].position
        # A tile is queries of one head, or else the lone queries of several.
        alone = queries == 1
        for head in range(first_head, end_head, TILE_QUERIES if alone else 1):
            for done in range(0, queries, TILE_QUERIES):
                tile = min(TILE_QUERIES, end_head - head if alone else queries - done)
                begin = max(origin + done // h.group + 1 - a.window, 0) // PAGE_SIZE * PAGE_SIZE
                end = origin + min(done + tile - 1, queries - 1) // h.group + 1
                pages = _Pages(h.cache + head * _head_size(size), table, h.page_stride, size, begin, end)
                query = h.queries + ((head * h.most_rows + row) * h.group + done) * h.head_stride
                if alone:
                    _score_heads(0, tile, (pages, query, h.most_rows * h.head_stride, scores, stride))
                else:
                    _score(0, tile, (pages, query, h.head_stride, scores, stride))
                for member in range(tile):
                    own, high = scores + member * stride, end if alone else origin + (done + member) // h.group + 1
                    own[stride - 1] = np.float32(1) / _soften(own, begin, end, high - a.window, high)
                if alone:
                    _mix_heads(0, tile, (pages, mixed, h.head_stride, scores, stride))
                else:
                    _mix(0, tile, (pages, mixed, h.head_stride, scores, stride))
                for member in range(tile):
                    later, place = (0, member) if alone else divmod(done + member, h.group)
                    out = a.out + ((row + later) * a.out_stride + (head * h.group + place) * size)
                    own, factor = mixed + member * h.head_stride, scores[(member + 1) * stride - 1]
                    for at in range(0, size - _LANES + 1, _LANES):
                        store(out + at, load(own + at, _LANES) * factor)
                    for at in range(size - size % _LANES, size):
                        out[at] = own[at] * factor
