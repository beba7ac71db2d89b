/* A folder's name must follow from its key, whatever other keys there are, and must not give the
 * key away. So it is a salted hash that is slow to compute. */
#include "key_folders.h"

#include <errno.h>
#include <fcntl.h>
#include <nettle/base16.h>
#include <nettle/pbkdf2.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/output.h"
#include "server.h"

/* No client can name it, for its dot. */
#define KEYS_FOLDER ".keys"
#define SALT_START "quern salt 1 "

enum { ROUNDS = 600000, HASH_BYTES = 16, DIGITS = 2 * HASH_BYTES };

typedef struct Hex {
    char digits[DIGITS + 1];
} Hex;

/* The latest name of each key's folder. The salt changes if someone empties the folder. */
typedef struct Name {
    Hex salt, hash;
} Name;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Name *names;

static Hex hex_of(const uint8_t bytes[HASH_BYTES]) {
    Hex hex = {0};
    base16_encode_update(hex.digits, HASH_BYTES, bytes);
    return hex;
}

static QuernStatus make_folder(const char *path, QuernError *err) {
    return mkdir(path, 0700) && errno != EEXIST ? FAIL_ERRNO(err, "%s", path) : QUERN_OK;
}

static QuernStatus write_salt(const char *path, QuernError *err) {
    uint8_t random[HASH_BYTES];
    if (getentropy(random, sizeof(random))) return FAIL_ERRNO(err, "random salt");
    char line[sizeof(SALT_START) + DIGITS + 1];
    snprintf(line, sizeof(line), SALT_START "%s\n", hex_of(random).digits);
    OutputFile *file;
    TRY(qn_output_open_private(&file, path, err));
    QuernStatus status = qn_output_write(file, line, strlen(line), err);
    if (!status) status = qn_output_commit(file, err);
    qn_output_close(file);
    return status;
}

/* Two servers may share the folder, and the second must not replace the first one's salt. */
static QuernStatus make_salt(const char *folder, const char *path, QuernError *err) {
    TRY(make_folder(folder, err));
    const int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return FAIL_ERRNO(err, "%s", folder);
    flock(fd, LOCK_EX);
    const QuernStatus status = access(path, F_OK) ? write_salt(path, err) : QUERN_OK;
    close(fd);
    return status;
}

static QuernStatus read_salt(Hex *salt, const char *path, QuernError *err) {
    MappedFile file;
    TRY(qn_file_map(&file, path, err));
    const Text text = text_at(file.data, file.size), start = TEXT(SALT_START);
    const bool valid = text_starts(text, start) && text.size >= start.size + DIGITS;
    if (valid) memcpy(salt->digits, text.data + start.size, DIGITS);
    qn_file_unmap(&file);
    return valid ? QUERN_OK : FAIL(err, QUERN_ERR_IO, "%s: damaged, or of a later version", path);
}

static QuernStatus hash_key(Hex *hash, int32_t key, Hex salt, QuernError *err) {
    pthread_mutex_lock(&lock);
    if (!names) names = calloc(access_key_count(&flags.access), sizeof(*names));
    Name name = names ? names[key] : (Name){0};
    const bool has_names = names;
    pthread_mutex_unlock(&lock);
    if (!has_names) return FAIL_MEMORY(err);

    if (!*name.hash.digits || memcmp(&name.salt, &salt, sizeof(salt)) != 0) {
        const char *secret = access_key(&flags.access, key);
        uint8_t bytes[HASH_BYTES];
        pbkdf2_hmac_sha256(strlen(secret), (const uint8_t *)secret, ROUNDS, DIGITS,
                           (const uint8_t *)salt.digits, sizeof(bytes), bytes);
        name = (Name){salt, hex_of(bytes)};
        pthread_mutex_lock(&lock);
        names[key] = name;
        pthread_mutex_unlock(&lock);
    }
    *hash = name.hash;
    return QUERN_OK;
}

QuernStatus key_folder(char *path, int32_t key, bool create, QuernError *err) {
    char keys[PATH_MAX], salt_path[PATH_MAX];
    *path = '\0';
    TRY(qn_path(keys, err, "%s/" KEYS_FOLDER, flags.slot_folder));
    TRY(qn_path(salt_path, err, "%s/salt", keys));
    if (access(salt_path, F_OK)) {
        if (!create && errno == ENOENT) return QUERN_OK;
        TRY(make_salt(keys, salt_path, err));
    }
    Hex salt = {0}, hash;
    TRY(read_salt(&salt, salt_path, err));
    TRY(hash_key(&hash, key, salt, err));
    TRY(qn_path(path, err, "%s/%s", keys, hash.digits));
    return create ? make_folder(path, err) : QUERN_OK;
}

void key_folders_free(void) {
    free(names);
    names = NULL;
}
