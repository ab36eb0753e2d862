#!/bin/sh
# Makes commands.flac: four words, a second apart, 16 kHz. Needs espeak-ng and sox.
set -eu
words="yes no left right"
for word in $words; do
    espeak-ng -v en-us -s 140 -z --stdout "$word" |
        sox -R -V1 -t wav - -t s16 - gain -4 rate 16000 pad 0.4 0.6
done | sox -R -t s16 -r 16000 -c 1 - --comment "" "$(dirname "$0")/commands.flac"
