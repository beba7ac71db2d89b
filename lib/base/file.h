/* Paths, and files that are read through a mapping. */
#pragma once

#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"

/* Formats a path into PATH_MAX bytes, and fails rather than cut it short. */
QuernStatus qn_path(char *path, QuernError *err, const char *format, ...) PRINTF_LIKE(3, 4);

/* Whether a path from a file or a server is relative, and has no empty, "." or ".." part. */
bool qn_path_stays_inside(const char *path);

/* What follows a path's last slash. */
static inline const char *file_name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Names a file whatever path, symbolic link or hard link leads to it. */
typedef struct FileId {
    dev_t device;
    ino_t inode;
} FileId;

static inline FileId file_id_of(const struct stat *info) {
    return (FileId){info->st_dev, info->st_ino};
}

static inline bool same_file(FileId a, FileId b) {
    return a.device == b.device && a.inode == b.inode;
}

/* Returns false if `path` leads to nothing. */
bool qn_file_id(FileId *id, const char *path);

/* `name` is the part of `path` within the folder. Returns false if memory ran out. */
typedef bool FileVisit(void *arg, const char *path, const char *name);

/* Visits the regular files up to `depth` folders below one, through links. What cannot be read is
 * passed over. Returns false if memory ran out, where glibc's fts would crash. */
bool qn_visit_files(const char *folder, int depth, FileVisit *visit, void *arg);

/* Opens a new file in `folder` for reading and writing, and removes its name, so that it goes when
 * it is closed. `path` has PATH_MAX bytes, and gets the name for messages. A failure sets errno. */
QuernStatus qn_open_temporary(int *fd, char *path, const char *folder, QuernError *err);

typedef struct MappedFile {
    const uint8_t *data; /* NULL for an empty file */
    size_t size;
    FileId id;
} MappedFile;

/* Maps a regular file read-only. */
QuernStatus qn_file_map(MappedFile *file, const char *path, QuernError *err);

/* Accepts a zeroed struct. */
void qn_file_unmap(MappedFile *file);

/* Stops counting part of a mapped file against this process's memory. It stays readable. */
void qn_file_release(const void *mapped, size_t size);
