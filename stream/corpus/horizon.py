from voxloom.stream.corpus.listing import lag_of as lag_of
