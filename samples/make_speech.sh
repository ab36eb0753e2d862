#!/bin/sh
# Makes speech.flac: four sentences with pauses, 16 kHz. Needs espeak-ng and sox.
set -eu
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

say() { # number, seconds of silence before and after, words
    espeak-ng -v en-us -s 165 -z -w "$work/said" "$4"
    sox -R -t wav "$work/said" "$work/$1.wav" gain -4 rate 16000 pad "$2" "$3"
}

say 1 0.6 0.9 "Is anyone on the line?"
say 2 0 1.1 "We are weaving a long and winding story."
say 3 0 0.8 "Give me a moment and I will be ready."
say 4 0 0.7 "And now I am done."
sox -R "$work"/*.wav --comment "" "$here/speech.flac"
