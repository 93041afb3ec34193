"""A recurrent state, as in GDN, Mamba2 and short convolutions. One block stands for all earlier tokens."""

from pytest_kvguard.kinds.kind import Kind

KIND = Kind(
    name="state",
    classes=("MambaManager", "MambaSpec"),
    first_read=lambda position, _span: position,
    addresses_tokens=False,
    event_labels=("mamba",),
)
