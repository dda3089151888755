"""From a field's bytes to its value, and back.

`decoder`, `encoder` and `metadata` choose a codec by the field's extension. The codecs are in
`values`, `array_files`, `imaging` and `audio_video`, and `crops` fuses decoding with resizing.
`csrc` holds the C extensions, which are optional and change nothing but the speed.
"""
