/* Together, and repeated as far as is needed, these are also the prompt that the models run. */
#include "study/check/stages.h"

const ProbeText qn_probe_texts[] = {
    {"English",
     "A quern is a pair of stones for grinding grain by hand. The lower stone stays still, while "
     "the upper one is turned with a wooden handle. Grain is poured through a hole in the middle, "
     "and flour works its way out at the edge. For thousands of years nearly every household owned "
     "one, and someone had to spend hours at it each day. Water mills and windmills slowly took "
     "over the work, although many families kept their stones to avoid paying the miller.\n\nBread "
     "needs only flour, water, salt and time. The baker mixes them in the evening, leaves the "
     "dough "
     "in a cool place overnight, and lights the oven before dawn. When the loaves sound hollow, "
     "they are ready. Why does the crust turn brown? Heat makes sugars and proteins react, which "
     "also gives fresh bread most of its smell."},
    {"contractions",
     "I'm sure they've gone, but we'll see; it's what YOU'D do, isn't it? 'Tis so."},
    {"numbers", "In 1987 it cost $1,234.50, up 7.5% from 3 33 333 3333 33333 1234567890; ½ of x²."},
    {"code", "def mean(xs):\n    if len(xs) != 0:\n        return sum(xs) / len(xs)  # camelCase\n"
             "\treturn {\"a_b\": [1, -2]}; // https://example.org/a?b=c&d"},
    {"white space", " one  two   three    four\t\tfive \n six\n\n\nseven\r\neight \xc2\xa0nine  "},
    {"punctuation", "Wait... what?! (Really) -- “yes” — «oui» … a+b=c ~ `x` <td> @#$%^&*|\\"},
    {"accents", "Die Mühle am Fluß mahlt Getreide. Le meunier a déjà moulu le blé. ¿Dónde está el "
                "niño? Młyn wodny już działa. Cối xay gió ở đâu? İstanbul'da değirmen."},
    {"Cyrillic and Greek", "Мельник мелет зерно на муку. Ο μύλος αλέθει το σιτάρι."},
    {"Arabic and Hebrew", "يطحن الطحان القمح في الصباح ١٢٣. הטוחן טוחן חיטה."},
    {"Hindi and Thai", "चक्की में गेहूँ पीसा जाता है। โรงสีบดข้าวเป็นแป้ง"},
    {"Chinese and Japanese", "石磨把小麦磨成面粉，已有2000年。石臼で小麦をひいてパンを作ります。"},
    {"Korean", "맷돌로 밀을 갈아 빵을 만듭니다."},
    {"emoji", "Bread 🍞 and wheat 🌾, a cook 👩‍🍳, a flag 🇳🇱, ✅ done"},
    {"unnormalized text", "cafe\xcc\x81 \xef\xac\x81ne \xef\xbc\xa1\xef\xbc\xa2 \xe2\x84\xab"},
    {0},
};
