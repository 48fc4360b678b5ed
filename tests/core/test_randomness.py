import hashlib

from fedcl.core.randomness import address, generator


def test_an_address_is_a_hash_of_its_parts_and_so_the_same_everywhere():
    digest = hashlib.blake2b(b"7/shuffle/3/12", digest_size=8).digest()
    assert address(7, "shuffle", 3, 12) == int.from_bytes(digest, "little") // 2


def test_every_part_of_an_address_matters():
    places = [(0, "a", 1, 2), (1, "a", 1, 2), (0, "b", 1, 2), (0, "a", 2, 1), (0, "a", 12)]
    assert len({address(*place) for place in places}) == len(places)


def test_a_draw_does_not_depend_on_earlier_draws():
    first = generator(0, "a", 1).random(3).tolist()
    generator(0, "a", 1).random(100)
    assert generator(0, "a", 1).random(3).tolist() == first
