"""Speech to words, with Kaldi's models: see docs/vosk.md."""
