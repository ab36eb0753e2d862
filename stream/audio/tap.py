from voxloom.stream.audio.reader import Tap as Tap
