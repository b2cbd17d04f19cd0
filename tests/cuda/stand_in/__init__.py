"""A CUDA that launches nothing, on which torch's CUDA build runs without a card.

torch links the CUDA runtime, cuBLAS, cuDNN and NCCL dynamically, so a preloaded library can answer for them. Every line
on the host then runs as it does on a GPU: the operators' argument checks, the caching allocator and Triton's compiler.
No kernel runs, so this shows nothing of values, races or time on a device.

    native/            the library, which logs each launch, wait and transfer
    library.py         builds it
    machine.py         runs commands on some of its cards
    models.py          checkpoints of any size that take no room on the disk
    adjustments.py     what shardfit needs where every value read from a device is zero
    known_integers.py  keeps the values of the small integer tensors that a vision tower reads back
    recording.py       marks a run's steps in the log, and lists one step's operators
    logs.py            reads the log
"""
