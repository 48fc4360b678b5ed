import torch

from fedcl.core.tensors import Sparse, TaskRecord, map_tensors, nbytes, tensors_in, weighted_sum


def test_a_sparse_tensor_keeps_only_the_chosen_places():
    dense = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    sparse = Sparse.of(dense, dense % 2 == 0)
    assert sparse.index.tolist() == [1, 3]
    assert sparse.dense().tolist() == [[0, 2], [0, 4]]
    assert nbytes(sparse) == 2 * 8 + 2 * 4


def test_mapping_reaches_every_tensor_and_leaves_the_tree_alone():
    one = torch.tensor([1])
    tree = {"a": [one, (one, "text")], "b": Sparse((4,), one, one), "n": 5}
    doubled = map_tensors(lambda tensor: 2 * tensor, tree)
    assert [tensor.item() for tensor in tensors_in(doubled)] == [2, 2, 2, 2]
    assert (doubled["n"], doubled["b"].shape, doubled["a"][1][1]) == (5, (4,), "text")
    assert [tensor.item() for tensor in tensors_in(tree)] == [1, 1, 1, 1]


def test_a_weighted_sum_changes_none_of_its_terms():
    terms = [torch.tensor(4.0), torch.tensor(8.0)]
    assert weighted_sum(terms, [0.25, 0.75]).item() == 1 + 6
    assert [term.item() for term in terms] == [4, 8]


def test_a_task_record_owns_its_storage_and_counts_like_any_dict():
    stack = torch.ones(5, 3)
    record = TaskRecord(0, {"rows": {"first": stack[0]}})
    tree = {"tasks": [record], "other": stack}
    assert record["rows"]["first"].untyped_storage().nbytes() == 3 * 4
    assert nbytes(tree) == (3 + 15) * 4
    assert len(tensors_in(tree)) == 2
    assert map_tensors(torch.neg, tree)["tasks"][0]["rows"]["first"].tolist() == [-1] * 3
    assert map_tensors(torch.neg, tree, keep=lambda _: True)["tasks"][0] is record
