#!/bin/sh
# Makes talk.flac: three sentences in a voice that recognisers can follow, 16 kHz. Needs sox, the
# piper-tts package, and the path of Piper's voice en_US-ljspeech-medium.onnx, which was trained on
# the LJ Speech Dataset (public domain).
set -eu
here=$(dirname "$0")
voice=$1
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

say() { # number, seconds of silence before and after, words
    echo "$4" | piper --model "$voice" --noise-scale 0 --noise-w-scale 0 --output-file "$work/said"
    sox -R -t wav "$work/said" "$work/$1.wav" gain -4 rate 16000 pad "$2" "$3"
}

say 1 0.5 1.0 "Good morning, and thank you for calling."
say 2 0 1.0 "Your order left our warehouse yesterday, and should arrive on Friday."
say 3 0 0.7 "Is there anything else I can help you with?"
sox -R "$work"/*.wav --comment "" "$here/talk.flac"
