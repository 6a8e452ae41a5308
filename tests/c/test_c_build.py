"""The header compiles with no warning, alone and beside dlpack.h, and its reference is whole."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
from support import ROOT
from support.c import HEADER, build
from support.frameworks import installed

INTERFACE = HEADER.partition("Private from here on")[0]
CALLS = re.findall(r"^static inline .*?(tl_\w+)\(", INTERFACE, re.M)
LANGUAGES = {"c": ("cc", "-std=c11", "-xc"), "c++": ("c++", "-std=c++17", "-xc++")}
USES_DLPACK = """
    int axes(tl_value *value) {
        DLManagedTensorVersioned *managed;
        return tl_to_dlpack(value, &managed) ? -1 : managed->dl_tensor.ndim;
    }
"""


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
def test_beside_the_dlpack_h_of_torch(language, order, tmp_path):
    installed("torch")
    dlpack = Path(importlib.util.find_spec("torch").origin).with_name("include") / "ATen/dlpack.h"
    includes = [f'#include "{name}"\n' for name in (dlpack, "tensorlib.h", "tensorlib.h")[::order]]
    (tmp_path / "source").write_text("".join(includes) + USES_DLPACK)
    build(*LANGUAGES[language], "-fsyntax-only", tmp_path / "source")


def test_units_in_both_languages_share_values_and_errors(store, tmp_path):
    """Some warnings come only from the optimizer, and only for functions that are used."""
    (tmp_path / "c").write_text(f"""
        #include <stdio.h>
        #include <tensorlib.h>
        void (*all[])(void) = {{{", ".join(f"(void (*)(void)){call}" for call in CALLS)}}};
        tl_status get(const char *path, const char *name, tl_value **out) {{
            tl_store *store;
            tl_status status = tl_open(path, NULL, &store);
            if (!status) status = tl_get(store, name, 0, out);
            tl_close(store);
            return status;
        }}
    """)
    (tmp_path / "c++").write_text("""
        #include <tensorlib.h>
        extern "C" tl_status get(const char *, const char *, tl_value **);
        int main(int, char **argv) {
            tl_value *value;
            if (get(argv[1], "x", &value)) return 1;
            printf("%s\\n", tl_dtype_name(value->tensor.dtype));
            tl_release(value);
            if (get(argv[1], "missing", &value)) puts(tl_error());
        }
    """)
    for language, command in LANGUAGES.items():
        source = tmp_path / language
        build(*command, "-O2", "-D_FORTIFY_SOURCE=2", "-Wshadow", "-c", source, "-o", f"{source}.o")
    build("cc", *tmp_path.glob("*.o"), "-o", tmp_path / "program")  # so with no C++ library
    store.put("x", [1.5])
    printed = subprocess.check_output([tmp_path / "program", store.path], text=True)
    assert printed.startswith("float64\nno tensor is named 'missing'")


def test_the_examples_are_cpp_too(tmp_path):
    guide = re.findall(r"```c\n(.*?)```", (ROOT / "docs/guides/c.md").read_text(), re.S)
    assert guide
    for text in (*guide, (ROOT / "examples/c_camera.c").read_text()):
        (tmp_path / "source").write_text(text)
        lenient = "-Wno-pedantic", "-Wno-missing-field-initializers"  # for fields that are named
        build(*LANGUAGES["c++"], *lenient, "-fsyntax-only", tmp_path / "source")


def test_the_reference_has_every_public_name_and_the_header_has_no_others():
    def names(text):
        return set(re.findall(r"\b(?:tl|TL)_\w+", text))

    assert len(CALLS) > 25 and names(HEADER) == names(INTERFACE)
    assert names((ROOT / "docs/reference/c.md").read_text()) == names(INTERFACE)
    assert all(name.startswith(("TL_", "TLI_")) for name in re.findall(r"#define (\w+) ", HEADER))
