"""Finding out whether a module, a class or an object has been patched, with dictionaries' versions and without."""

from types import ModuleType

import pytest

from opgauge.judge.candidate import namespaces
from opgauge.judge.candidate.namespaces import Namespace


class EqualToAll:
    def __eq__(self, other):
        return True


def replace(owner):
    # Often enough for the interpreter to specialise the store.
    for _ in range(99):
        owner.name = EqualToAll()


@pytest.fixture(autouse=True, params=sorted({False, namespaces.HAS_VERSIONS}))
def versions(request, monkeypatch):
    monkeypatch.setattr(namespaces, "HAS_VERSIONS", request.param)


@pytest.mark.parametrize("make", [lambda: ModuleType("module"), lambda: type("Class", (), {}), EqualToAll])
@pytest.mark.parametrize("patch", [replace, lambda each: delattr(each, "name"), lambda each: setattr(each, "new", 1)])
def test_every_patch_shows(make, patch):
    replace(owner := make())
    before, stock = Namespace(owner), owner.name
    assert before.is_unchanged() and before.renewed() is before
    patch(owner)
    assert not before.is_unchanged() and before.stock["name"] is stock
    assert before.renewed().is_unchanged()


def test_an_object_that_is_given_another_dictionary_has_changed():
    before = Namespace(owner := EqualToAll())
    owner.__dict__ = {"name": 1}
    assert not before.is_unchanged()
