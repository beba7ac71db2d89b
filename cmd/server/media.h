/* The pictures of a request, from their URLs to files that are known to decode. */
#pragma once

#include "server.h"

enum { MAX_PICTURES = 1024 }; /* in a prompt */

/* media_files.c */

/* Gives the bytes that a data URI, bare base64 or a file:// name stands for, which it charges to
 * the account first. Release them with free(), even after a failure. */
QuernStatus read_media(Buffer *file, Text url, Account *account, QuernError *err);

/* media.c */

/* Refuses the fields in which other routes take pictures. */
void refuse_media(Fields *f);

/* Each reads the files and their headers, and charges for the part that they will have in a prompt.
 * The second takes the object that has `multimodal_data`. Free the pictures even after a failure.
 */
QuernStatus read_chat_pictures(Pictures *pictures, Request *r, const json_t *messages,
                               QuernError *err);
QuernStatus read_listed_pictures(Pictures *pictures, Request *r, const json_t *holder,
                                 QuernError *err);
void free_pictures(Pictures pictures);

/* The tokens that they take. */
size_t picture_rows(Pictures pictures);

/* Decodes each, so that a damaged one is refused before there is work to lose. With `cold` it does
 * so even for one that this key has sent before. */
QuernStatus check_pictures(Pictures pictures, Request *r, bool cold, QuernError *err);

/* Renders a chat as a text with a MEDIA_MARKER for each picture, as /completion takes it. */
QuernStatus render_with_markers(ChatRequest request, size_t n_pictures, ChatPrompt *prompt,
                                QuernError *err);
