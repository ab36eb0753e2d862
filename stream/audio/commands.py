from voxloom.stream.audio.files import open_command as open_command
