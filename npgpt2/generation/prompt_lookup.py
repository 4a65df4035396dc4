"""Prompt lookup decoding: draft tokens from repetition in the text, so that one pass verifies several."""

NGRAM_SIZES = (32, 16, 8, 4, 3, 2, 1)  # the longest n-gram that has occurred before makes the prediction
DRAFT_LENGTHS = (3, 7, 15, 31)  # with the last token, these give the row counts that the kernels favor


class NgramDrafter:
    """Predicts every token from earlier n-grams, and drafts only after a streak of correct predictions."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.ngram_ends: dict[tuple[int, ...], int] = {}  # the index after each n-gram's last occurrence
        self.source_index: int | None = None  # of the earlier token that is predicted to come next
        self.streak = 0
        self.required_streak = 1
        self.draft_length = 0  # of the last draft

    def extend(self, new_tokens: list[int]) -> None:
        """Append `new_tokens`. After a draft, they are its accepted tokens and one more."""
        if len(new_tokens) - 1 < min(2, self.draft_length):  # the draft was rejected
            self.required_streak *= 3
        elif self.draft_length:
            self.required_streak = max(1, self.required_streak // 2)
        for token in new_tokens:
            is_predicted = self.source_index is not None and self.tokens[self.source_index] == token
            self.streak = self.streak + 1 if is_predicted else 0
            self.tokens.append(token)
            ngrams = [tuple(self.tokens[-n:]) for n in NGRAM_SIZES if n <= len(self.tokens)]
            self.source_index = next(filter(None, map(self.ngram_ends.get, ngrams)), None)
            self.ngram_ends.update(dict.fromkeys(ngrams, len(self.tokens)))

    def draft_tokens(self, min_length: int, max_length: int) -> list[int]:
        """Return between `min_length` and `max_length` tokens that may follow, or none."""
        confidence = 3 * (1 + self.streak - self.required_streak)
        length = min(max_length, max((n for n in DRAFT_LENGTHS if n <= confidence), default=0))
        self.draft_length = length if self.source_index is not None and length >= min_length else 0
        start = self.source_index or 0
        period = self.tokens[start : start + self.draft_length]
        return [period[i % len(period)] for i in range(self.draft_length)]
