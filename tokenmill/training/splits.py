"""Which text is trained on and which is held out. This is settled before any window is cut."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import islice
from pathlib import Path

from tokenmill.training.recipe import Data
from tokenmill.training.sources import Piece, Source, is_one_document, read_pieces
from tokenmill.training.tables import Document, plain_text
from tokenmill.training.text import PARAGRAPH_BREAK

SPLITS = ("train", "validation", "test")

_USUAL_VALIDATION = 0.1
_MOST_BOOKS = 50  # more files than this are notes or articles, and are held out whole if each is small
_RANKED_DOCUMENTS = 100_000
_SHORTEST_LEAK = 40  # shorter lines and paragraphs, such as headings, recur without being copies


def resolve_split(sources: Sequence[Source], data: Data, most_bytes: int) -> dict[str, object]:
    """Recipe settings for an open `validation`, of about `most_bytes` at most, and an `auto` split."""
    files = [path for source in sources for path in source.files]
    size, share, split = sum(path.stat().st_size for path in files), data.validation, data.split
    if share is None:  # to one digit, so that line endings do not move the split
        share = min(_USUAL_VALIDATION, float(f"{most_bytes / max(size, 1):.0e}"))
    if split == "auto":
        books = [path.stat().st_size for path in files if is_one_document(path, data)]
        split = "tail" if books and (len(books) <= _MOST_BOOKS or max(books) > share * size) else "document"
    return {"data.validation": share, "data.split": split}


class Splitter:
    def __init__(self, sources: Sequence[Source], data: Data) -> None:
        self._files = [path for source in sources for path in source.files]
        self._numbers = {path: number for number, path in enumerate(self._files)}
        self._data = data
        self._held_out = (data.validation or 0) + data.test
        self._tail_sizes: dict[Path, int] = {}
        # Notes get copied, quoted and exported, so whole ones that differ may still share passages.
        has_notes = any(is_one_document(path, data) for path in self._files)
        self._screens = data.split == "tail" or (data.split == "document" and has_notes)

    def pieces(self, path: Path) -> Iterator[tuple[str, Piece]]:
        for split, piece in self._assigned(path):
            if split == "train" and self._screens:
                piece = self._without_leaks(piece)
            if piece.content:
                yield split, piece

    def texts(self, *splits: str) -> Iterator[str]:
        for path in self._files:
            yield from (plain_text(piece.content) for split, piece in self.pieces(path) if split in splits)

    def _assigned(self, path: Path) -> Iterator[tuple[str, Piece]]:
        return self._by_tail(path) if self._data.split == "tail" else self._by_ticket(path)

    def _by_ticket(self, path: Path) -> Iterator[tuple[str, Piece]]:
        ticket = self._file_ticket(path) if is_one_document(path, self._data) else None
        for number, piece in enumerate(read_pieces(path, self._data)):
            drawn = self._ticket(path, number, piece.content) if ticket is None else ticket
            yield SPLITS[sum(drawn < limit for limit in self._limits)], piece

    def _ticket(self, path: Path, number: int, content: Document) -> bytes:
        """Copies of a document draw the same ticket, so they stay together, unless the split is plainly random."""
        identity = f"{self._numbers[path]} {number}" if self._data.split == "random" else _plain(content)
        return blake2b(f"{self._data.split_seed} {identity}".encode(), digest_size=8).digest()

    def _file_ticket(self, path: Path) -> bytes:
        tickets = (self._ticket(path, 0, piece.content) for piece in read_pieces(path, self._data))
        return blake2b(b"".join(tickets), digest_size=8).digest()

    @cached_property
    def _limits(self) -> list[bytes]:
        """The lowest tickets are held out. Ranking the first ones makes the shares exact on a small corpus."""

        def tickets() -> Iterator[bytes]:
            for path in self._files:
                if is_one_document(path, self._data):
                    yield self._file_ticket(path)
                else:
                    pieces = enumerate(read_pieces(path, self._data))
                    yield from (self._ticket(path, number, piece.content) for number, piece in pieces)

        ranked = sorted(set(islice(tickets(), _RANKED_DOCUMENTS)))
        shares = (self._data.validation, self._data.test)
        validation, test = (max(1, round(share * len(ranked))) if share else 0 for share in shares)
        return [ranked[count] if count < len(ranked) else b"\xff" * 9 for count in (validation + test, test)]

    def _by_tail(self, path: Path) -> Iterator[tuple[str, Piece]]:
        if path not in self._tail_sizes:
            self._tail_sizes[path] = sum(_size(piece.content) for piece in read_pieces(path, self._data))
        total = self._tail_sizes[path]
        cuts = [round(total * (1 - share)) for share in (self._held_out, self._data.test)]
        reach = int(total * min(self._data.validation or 1, self._data.test or 1) / 2)
        split = offset = 0
        for content, whole in read_pieces(path, self._data):
            while content:
                while split < len(cuts) and offset >= cuts[split]:
                    split += 1
                taken, content = content, ""
                if not whole and isinstance(taken, str) and split < len(cuts):
                    end = _boundary(taken, cuts[split] - offset, reach)
                    taken, content = taken[:end], taken[end:]
                offset += _size(taken)
                yield SPLITS[split], Piece(taken, whole)

    @cached_property
    def _held_out_hashes(self) -> set[int]:
        """Of documents, paragraphs and lines."""
        found = set[int]()
        for content, whole in (
            piece for path in self._files for split, piece in self._assigned(path) if split != "train"
        ):
            if whole:
                found.add(hash(_plain(content)))
            if isinstance(content, str):
                parts = map(str.strip, _paragraphs(content) + content.split("\n"))
                found.update(hash(part) for part in parts if len(part) >= _SHORTEST_LEAK)
        return found

    def _without_leaks(self, piece: Piece) -> Piece:
        """A copy of held-out text is not trained on."""
        (content, whole), held_out = piece, self._held_out_hashes
        if whole and hash(_plain(content)) in held_out:
            return Piece("", whole)
        if isinstance(content, str):
            for cut in (_paragraphs, lambda text: text.splitlines(keepends=True)):
                content = "".join(part for part in cut(content) if hash(part.strip()) not in held_out)
        return Piece(content, whole)


def _boundary(text: str, start: int, reach: int) -> int:
    """The first paragraph's end within `reach` of `start`; failing that, a line's, then a word's."""
    for separator in ("\n\n", "\n", " "):
        if (found := text.find(separator, start, start + reach)) >= 0:
            return found + len(separator)
    return start


def _paragraphs(text: str) -> list[str]:
    ends = [match.end() for match in PARAGRAPH_BREAK.finditer(text)]
    return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def _plain(content: Document) -> str:
    return content.strip() if isinstance(content, str) else json.dumps([(t["role"], t["content"]) for t in content])


def _size(content: Document) -> int:
    return len(content if isinstance(content, str) else _plain(content))
