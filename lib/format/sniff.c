/* Recognizing kinds of file by their magic numbers. */
#include "format/sniff.h"

#include <string.h>

typedef struct FileKind {
    const char *magic, *name, *hint;
} FileKind;

static const char download_hint[] = "download the file itself, not the page about it";
static const char unpack_hint[] = "unpack it first";
static const char ggml_hint[] = "convert the model again from its checkpoint";
static const char utf16_hint[] = "save it as UTF-8";

static const FileKind kinds[] = {
    {"GGUF", "a GGUF file", ""},
    {"version https://git-lfs", "a Git LFS pointer", "fetch the real file with 'git lfs pull'"},
    {"<!", "an HTML page", download_hint},
    {"<html", "an HTML page", download_hint},
    {"<HTML", "an HTML page", download_hint},
    {"<?xml", "an XML document", download_hint},
    {"PK\3\4", "a zip archive or PyTorch checkpoint", ""},
    {"\x1f\x8b\x08", "a gzip archive", unpack_hint},
    {"\x28\xb5\x2f\xfd", "a Zstandard archive", unpack_hint},
    {"\3757zXZ", "an xz archive", unpack_hint},
    {"BZh91AY", "a bzip2 archive", unpack_hint},
    {"lmgg", "an old GGML file", ggml_hint},
    {"fmgg", "an old GGML file", ggml_hint},
    {"tjgg", "an old GGML file", ggml_hint},
    {"\xff\xfe", "UTF-16 text", utf16_hint},
    {"\xfe\xff", "UTF-16 text", utf16_hint},
    {"{", "JSON text", ""},
};

static const FileKind *identify(const char *data, size_t size) {
    static const FileKind empty = {"", "an empty file", ""};
    static const FileKind safetensors = {"", "a safetensors file",
                                         "name the checkpoint's folder instead"};
    if (!size) return &empty;
    /* This comes first because it starts with a length, which can spell any short magic. */
    if (size > 8 && !memcmp(data + 4, "\0\0\0\0{", 5)) return &safetensors;

    size_t start = size - without_bom((Text){data, size}).size;
    while (start < MIN(size, 256) && data[start] && strchr(" \t\r\n", data[start])) start++;
    for (const FileKind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
        const size_t length = strlen(kind->magic);
        if (length <= size - start && !memcmp(data + start, kind->magic, length)) return kind;
    }
    return NULL;
}

QuernStatus qn_refuse_other_kind(const void *data, size_t size, const char *path,
                                 const char *wanted, QuernError *err) {
    const FileKind *kind = identify(data, size);
    if (!kind || !strcmp(kind->name, wanted)) return QUERN_OK;
    qn_error_set(err, QUERN_ERR_FORMAT, "%s: is %s, not %s", path, kind->name, wanted);
    qn_error_hint(err, "%s", kind->hint);
    return QUERN_ERR_FORMAT;
}

QuernStatus qn_refuse_encoded(Text text, const char *path, QuernError *err) {
    const FileKind *kind = identify(text.data, text.size);
    if (!kind || (kind->hint != unpack_hint && kind->hint != utf16_hint)) return QUERN_OK;
    return qn_refuse_other_kind(text.data, text.size, path, "UTF-8 text", err);
}
