"""A worker process: a task on each line from its parent, and a reply to each."""

from voxloom.stream.corpus import tasks
from voxloom.stream.processes import join_parent
from voxloom.stream.resources import keep_freed_memory

if __name__ == "__main__":
    hear, say = join_parent()
    keep_freed_memory()
    while True:
        say(tasks.answer(hear()))
