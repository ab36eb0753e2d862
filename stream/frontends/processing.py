from voxloom.stream.frontends.base import FrontEnd

Processed = FrontEnd
