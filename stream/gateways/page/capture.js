// Runs on the audio thread, and hands the microphone's samples to the page in blocks of 16-bit integers.

registerProcessor("capture", class extends AudioWorkletProcessor {
  filled = 0;

  constructor({ processorOptions: { seconds } }) {
    super();
    this.block = new Int16Array(Math.round(seconds * sampleRate));
  }

  process([[samples]]) {
    for (const sample of samples ?? []) {
      this.block[this.filled++] = Math.max(-32768, Math.min(32767, Math.round(sample * 32768)));
      if (this.filled === this.block.length) {
        this.port.postMessage(this.block);
        this.filled = 0;
      }
    }
    return true;
  }
});
