"""Holds an LLM's loop still, so that a test can put something between two steps."""

from jaxinfer.instance.stream import BlockingStream


def submit(llm, jobs):
    """The jobs advance only by `step`, until `finish` or another request sets the loop going."""
    instance, stream = llm._instance, BlockingStream(jobs)
    instance.worker.call(setattr, instance.loop, "_turn_is_queued", True)
    instance.submit(stream, dict(stream.jobs))
    instance.worker.call(setattr, instance.loop, "_turn_is_queued", False)
    return stream


def step(llm, count=1):
    loop = llm._instance.loop
    for _ in range(count):
        llm._instance.worker.call(loop._guarded, loop._step)


def finish(llm, stream):
    """The outputs, in the jobs' order."""
    llm._instance.worker.call(llm._instance.loop._queue_turn)
    return [output for _, output in sorted(stream, key=lambda pair: pair[0])]


def has_ended(job):
    return all(sample.result.finish_reason for sample in job.samples)
