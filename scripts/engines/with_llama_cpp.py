"""Runs in llama.cpp's environment, with its source on the path: the converter, with the patches of on_llama_cpp.py."""

import conversion
import convert_hf_to_gguf
from engines.forks import answer


def numbered_tokens(model) -> None:
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("gpt-2")
    model.gguf_writer.add_token_list([str(token) for token in range(model.hparams["vocab_size"])])
    model.gguf_writer.add_token_merges(["1 0"])


def patched_class(*arguments, **options):
    class Patched(found := conversion.get_model_class(*arguments, **options)):
        model_arch, set_vocab = found.model_arch, numbered_tokens

        def set_gguf_parameters(self) -> None:
            if self.hparams.get("n_group", 1) == self.hparams.get("topk_group"):
                self.hparams |= {"n_group": 1, "topk_group": 1}
            super().set_gguf_parameters()

    return Patched


if __name__ == "__main__":
    convert_hf_to_gguf.get_model_class = patched_class
    answer(convert_hf_to_gguf.main)
