"""The text after each image is tokenized too, and only once."""

from coordinator.core.blocks import unpack_ids
from coordinator.tokenizer.backend import TokenizerBackend
from coordinator.tokenizer.cache import PieceCache
from coordinator.tokenizer.incremental import IncrementalEncoder
from coordinator.tokenizer.prompt import no_pause
from engine_adapters.chat.conversation import MEDIA
from engine_adapters.chat.rendered import MAX_FOLLOWED_MEDIA, Rendered, cut_at_media
from engine_adapters.chat.splitting import safe_splitter
from tests.support.client import prose


def test_the_texts_between_images_have_their_own_ids_and_are_cached(smol_renderer):
    splitter = safe_splitter(smol_renderer.tokenizer, smol_renderer.markers)
    encoder = IncrementalEncoder(TokenizerBackend(smol_renderer), splitter, PieceCache(1 << 24))
    texts, new_chars = [prose(3000, 1), "", "é", prose(200, 2), prose(9000, 3)], []
    for _ in range(2):
        known, unknown_tokens, after = cut_at_media([MEDIA.join(["Look", *texts])])
        plan = encoder.plan(Rendered(known, unknown_tokens=unknown_tokens, after_media=after))
        new_chars.append(plan.new_chars)
        prompt = encoder.finish(plan, True, no_pause)
        expected = [smol_renderer.tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        assert list(map(unpack_ids, prompt.after_media)) == expected and not prompt.complete
    assert new_chars[0] == len("Look") + sum(map(len, texts)) and new_chars[1] < len(texts[0])


def test_the_number_of_texts_is_bounded():
    assert len(cut_at_media([MEDIA * MAX_FOLLOWED_MEDIA])[2]) == MAX_FOLLOWED_MEDIA
    assert not cut_at_media([MEDIA * (MAX_FOLLOWED_MEDIA + 1)])[2]
