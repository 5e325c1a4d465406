"""Whether row N of a batch is known to be the Nth sample that the loader drew."""

from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, default_convert

# These make one row of each sample, in order, or else another number of rows, which shows.
_ORDERLY_COLLATORS = {
    "transformers.data.data_collator": {
        "default_data_collator",
        "torch_default_data_collator",
        "DefaultDataCollator",
        "DataCollatorWithPadding",
        "DataCollatorForTokenClassification",
        "DataCollatorForMultipleChoice",
        "DataCollatorForSeq2Seq",
        "DataCollatorForLanguageModeling",
        "DataCollatorForPermutationLanguageModeling",
    },
    "trl.trainer.sft_trainer": {"DataCollatorForLanguageModeling"},
}


def keeps_order(loader: DataLoader[Any]) -> bool:
    if loader.batch_sampler is not None:
        return _collates_in_order(loader.collate_fn) and fetches_in_order(loader.dataset)
    is_indexed_plainly = type(loader.dataset) in (Tensor, TensorDataset)
    return loader.collate_fn is default_convert and is_indexed_plainly


def _collates_in_order(collate: Any) -> bool:
    """Any other function, or a subclass, may sort, drop or pack the samples."""
    kind = collate if type(collate) is type(default_collate) else type(collate)
    if (kind.__module__, kind.__name__) == ("transformers.trainer_utils", "RemoveColumnsCollator"):
        return _collates_in_order(collate.data_collator)
    return kind is default_collate or kind.__name__ in _ORDERLY_COLLATORS.get(kind.__module__, ())


def fetches_in_order(dataset: Any) -> bool:
    """A data set that fetches many samples at once may sort them, as for HDF5."""
    fetch_many = getattr(type(dataset), "__getitems__", None)
    if fetch_many is Subset.__getitems__:
        return fetches_in_order(dataset.dataset)
    return fetch_many is None or fetch_many.__module__.startswith("datasets.")  # Hugging Face's
