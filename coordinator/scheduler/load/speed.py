"""Prefill time, learnt from traffic: one formula for each model, and one factor on it for each rank."""

import math

# The formula before any traffic. Only its proportions outlive the first sample, and only until the data say otherwise.
PRIOR_TOKEN_SECONDS = 1e-4
PRIOR_OVERHEAD_TOKENS = 200.0
PRIOR_DOUBLING_TOKENS = 128_000.0
PRIOR_WEIGHT = 0.02
FORGOTTEN_SHARE = 1e-9

MAX_OVERHEAD_TOKENS = 4000.0
"""The floor under b. On a fast or noisy engine a plain fit finds that tokens cost nothing."""

TRUSTED_SAMPLES = 4
FIT_MEMORY_SAMPLES = 400
SLOWDOWN_MEMORY_SAMPLES = 32
BUSY_MEMORY_SAMPLES = 100
MIN_OWN_SHARE = 0.25
USEFUL_STEP_SHARE = 0.75
MAX_SUSPECT_SAMPLES = 16
SAME_SPEED = math.log(1.15)
MAX_SURPRISE = math.log(4.0)


def attention_pairs(total_tokens: float, cached_tokens: float) -> float:
    return (total_tokens - cached_tokens) * (total_tokens + cached_tokens)


class PrefillModel:
    """seconds = a + b * new + c * new * (total + cached), by least squares on the relative error.

    A prefill among decoding sequences also waits for their step. That is fitted apart, or the tokens would be blamed
    for it, and `a` holds as much of it as recent prefills have met.
    """

    def __init__(self) -> None:
        self.b = PRIOR_TOKEN_SECONDS
        self.a = self.b * PRIOR_OVERHEAD_TOKENS
        self.c = self.b / PRIOR_DOUBLING_TOKENS
        self.own_a = self.a
        """`a` without the round trip, which sending ahead hides, and without most of the decode step."""
        self._busy_excess = self._busy_weight = 0.0
        self.samples = 0
        self.trusted = False
        self.typical_seconds = self.a
        self.typical_factor = 1.0
        self._idle_a = self.a
        self._step_seconds = self._decoding_share = 0.0
        self._sums = (0.0,) * 9
        self._step_sums = (0.0,) * 4

    def seconds(self, new_tokens: float, pairs: float) -> float:
        return self.a + self.b * new_tokens + self.c * pairs

    def learn(self, new_tokens: float, pairs: float, seconds: float, factor: float, decoding: bool) -> None:
        """`factor` is the slowdown of the rank that took `seconds`, and `decoding` whether it had other sequences."""
        self.samples += 1
        self.trusted = self.samples >= TRUSTED_SAMPLES
        share = 1 / min(self.samples, SLOWDOWN_MEMORY_SAMPLES)
        self.typical_factor += share * (factor - self.typical_factor)
        seconds *= self.typical_factor / factor
        self.typical_seconds += share * (seconds - self.typical_seconds)
        self._decoding_share += share * (decoding - self._decoding_share)
        if self.samples == 1:
            ratio = seconds / self.seconds(new_tokens, pairs)
            self.a, self.b, self.c = self.a * ratio, self.b * ratio, self.c * ratio
            self._idle_a = self.a
        # Dividing by the mean of both times bounds the pull of an outlier in either direction.
        u = 2 / (seconds + self._idle_a + decoding * self._step_seconds + self.b * new_tokens + self.c * pairs)
        v, w, y = u * new_tokens, u * pairs, u * seconds
        keep = 1 - 1 / FIT_MEMORY_SAMPLES
        uu, uv, uw, vv, vw, ww, uy, vy, wy = self._sums
        self._sums = (
            keep * uu + u * u, keep * uv + u * v, keep * uw + u * w,
            keep * vv + v * v, keep * vw + v * w, keep * ww + w * w,
            keep * uy + u * y, keep * vy + v * y, keep * wy + w * y,
        )  # fmt: skip
        z, (zu, zv, zw, zy) = u * decoding, self._step_sums
        self._step_sums = keep * zu + z * u, keep * zv + z * v, keep * zw + z * w, keep * zy + z * y
        if self.samples < FIT_MEMORY_SAMPLES or self.samples % 4 == 0:
            self._fit(sweeps=1 + 200 // self.samples)

    def learn_busy(self, new_tokens: float, pairs: float, seconds: float) -> None:
        """Takes a prefill that was sent before the last had ended. Short ones say most about the fixed time."""
        predicted = self.seconds(new_tokens, pairs)
        weight, keep = 1 / (predicted + seconds) ** 2, 1 - 1 / BUSY_MEMORY_SAMPLES
        self._busy_excess = keep * self._busy_excess + weight * (seconds - predicted)
        self._busy_weight = keep * self._busy_weight + weight

    def _fit(self, sweeps: int) -> None:
        """Coordinate descent from the last fit, which keeps every term positive."""
        uu, uv, uw, vv, vw, ww, uy, vy, wy = self._sums
        zu, zv, zw, zy = self._step_sums
        a, b, c, step = self._idle_a, self.b, self.c, self._step_seconds
        overhead, doubling = PRIOR_OVERHEAD_TOKENS, PRIOR_DOUBLING_TOKENS
        # Two faint pseudo-samples, a = overhead * b and b = doubling * c, decide what prompts of one size cannot.
        first = PRIOR_WEIGHT / (a + overhead * b) ** 2
        second = PRIOR_WEIGHT / (b + doubling * c) ** 2
        uu, uv, vw = uu + first, uv - first * overhead, vw - second * doubling
        vv, ww = vv + first * overhead**2 + second, ww + second * doubling**2
        for _ in range(sweeps):
            step = max((zy - zu * a - zv * b - zw * c) / zu, 0.0) if zu > FORGOTTEN_SHARE * uu else 0.0
            b = max((vy - uv * a - vw * c - zv * step) / vv, (a + step) / MAX_OVERHEAD_TOKENS)
            a = max((uy - uv * b - uw * c - zu * step) / uu, b)
            c = max((wy - uw * a - vw * b - zw * step) / ww, 0.0)
        self._idle_a, self._step_seconds = a, step
        self.a, self.b, self.c = a + self._decoding_share * step, b, c
        excess = self._busy_excess / self._busy_weight if self._busy_weight else 0.0
        own_a = self.a + excess - USEFUL_STEP_SHARE * self._decoding_share * step
        self.own_a = min(max(own_a, MIN_OWN_SHARE * self.a), self.a)


class Slowdown:
    """One rank's time as a multiple of its model's. It is exactly 1 until the rank clearly differs."""

    __slots__ = ("_mean", "_samples", "_variance", "factor")

    def __init__(self) -> None:
        self.factor = 1.0
        self._samples = 0
        self._mean = self._variance = 0.0

    def learn(self, ratio: float) -> None:
        self._samples += 1
        count = min(self._samples, SLOWDOWN_MEMORY_SAMPLES)
        surprise = max(-MAX_SURPRISE, min(math.log(ratio) - self._mean, MAX_SURPRISE))
        self._mean += surprise / count
        self._variance += (surprise * surprise - self._variance) / count
        differs = count >= TRUSTED_SAMPLES and abs(self._mean) > SAME_SPEED + 2 * math.sqrt(self._variance / count)
        self.factor = math.exp(self._mean) if differs else 1.0


class PrefillSampler:
    """Turns the first tokens of one rank into samples of work done against time taken.

    An engine that batches answers several prompts at once, so first tokens that come close together are one sample.
    """

    __slots__ = (
        "_busy",
        "_decoding",
        "_first_gap",
        "_new_tokens",
        "_pairs",
        "_seconds",
        "_started",
        "_suspects",
        "_unfinished",
        "cached_tokens",
        "doubtful",
        "last_finish",
        "slowdown",
        "speed",
    )

    SAME_BATCH_SHARE = 0.1

    def __init__(self, speed: PrefillModel) -> None:
        self.speed = speed
        self.slowdown = Slowdown()
        self.last_finish = -math.inf
        self._new_tokens = self._pairs = self._seconds = self._first_gap = 0.0
        self._decoding = self._busy = False
        self._started = -math.inf
        self.cached_tokens = self._suspects = 0
        self._unfinished = False
        self.doubtful = False
        """Whether the current sample holds a prefill whose work is not known. It is then dropped."""

    def finished(self, new_tokens: float, pairs: float, decoding: bool, sent: float, now: float) -> None:
        gap = now - max(sent, self.last_finish)
        if sent > self.last_finish or gap >= self.SAME_BATCH_SHARE * self._first_gap:
            if not self._unfinished:
                self.flush()
                self._decoding, self._busy = decoding, sent < self.last_finish
            self._first_gap, self._started = gap, now - gap
        self._unfinished = False
        self._new_tokens += new_tokens
        self._pairs += pairs
        self._seconds += gap
        self.last_finish = now

    def still_running(self, new_tokens: float, sent: float) -> None:
        """A long prefill that was already there may have taken most of the step, so the sample waits for its end."""
        self._unfinished |= sent < self._started and new_tokens > self._new_tokens

    def flush(self) -> None:
        if self._seconds > 0 and not self.doubtful and not self._lost_its_hit():
            if self.speed.trusted:
                self.slowdown.learn(self._seconds / self.speed.seconds(self._new_tokens, self._pairs))
                if self._busy:
                    self.speed.learn_busy(self._new_tokens, self._pairs, self._seconds / self.slowdown.factor)
            self.speed.learn(self._new_tokens, self._pairs, self._seconds, self.slowdown.factor, self._decoding)
        self._new_tokens = self._pairs = self._seconds = self._first_gap = 0.0
        self.doubtful, self.cached_tokens = False, 0

    def _lost_its_hit(self) -> bool:
        """Whether the sample is best explained by blocks that were evicted after their prompt was sent.

        Learning from it would inflate the fixed time, and with it the batches, which makes more prompts lose blocks.
        Many in a row mean that the rank really has slowed down.
        """
        if not self.speed.trusted or self.cached_tokens < MAX_OVERHEAD_TOKENS:
            return False
        predicted = self.speed.seconds(self._new_tokens, self._pairs)
        excess = self._seconds / self.slowdown.factor - predicted
        suspect = excess > max(predicted / 4, MAX_OVERHEAD_TOKENS * self.speed.b)
        self._suspects = self._suspects + 1 if suspect else 0
        return 0 < self._suspects <= MAX_SUSPECT_SAMPLES
