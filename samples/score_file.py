"""Print the speech in a recording: python samples/score_file.py [FILE]"""

import sys
from pathlib import Path

from voxloom.stream import Pipeline

path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("speech.flac")
result = Pipeline.load("silero-vad").score(path)
if result.error:
    sys.exit(result.error)

print(f"{len(result.scores)} frames")
for event in result.events:
    if event.type == "speech":
        print(f"speech from {event.start:.3f} to {event.end:.3f} s")
