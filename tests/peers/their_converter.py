"""Runs llama.cpp's converter on each folder given, leaving theirs.gguf beside it.

Arguments that start with "--" are passed on.

It writes no vocabulary, since it refuses one that it does not know by its hash.
"""

import json
import sys
from pathlib import Path

from programs import PEER_FILES

if __name__ == "__main__":
    sys.path[:0] = [str(PEER_FILES / "gguf-py"), str(PEER_FILES)]
    import conversion
    import convert_hf_to_gguf

    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    for folder in [word for word in sys.argv[1:] if word not in flags]:
        config = json.loads(Path(folder, "config.json").read_text())
        model = conversion.get_model_class(config["architectures"][0])
        model.set_vocab = model._set_vocab_none
        out = Path(folder).with_name("theirs.gguf")
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", str(out), *flags]
        convert_hf_to_gguf.main()
