/* Apart from decode.c, so that a program can hold pixels without linking the decoders. */
#include "image/image.h"

#include <stdlib.h>

QuernStatus qn_image_new(Image *image, ImageSize size, QuernError *err) {
    *image = (Image){size, malloc((size_t)size.width * size.height * 3)};
    return image->rgb ? QUERN_OK : FAIL_MEMORY(err);
}

void qn_image_free(Image *image) {
    free(image->rgb);
    *image = (Image){0};
}
