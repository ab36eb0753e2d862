"""How each operator treats a time axis, for models that are loaded with `time=`."""
