/* Each list is ordered so that any stretch of it is varied, since a sample takes only a few dozen
 * openers of a kind. In prose and chat, {} stands for a subject. */
#include "study/calibrate/openers.h"

#include <stdio.h>
#include <string.h>

#include "base/math.h"

static const char *const subjects[] = {
    "the Ottoman navy",
    "coral bleaching",
    "early jazz",
    "the Apollo program",
    "public libraries",
    "malaria",
    "the Danube",
    "professional cycling",
    "Gothic architecture",
    "inflation",
    "the Bronze Age",
    "silent film",
    "wind power",
    "the Korean War",
    "beekeeping",
    "constitutional law",
    "plate tectonics",
    "the Olympic Games",
    "Buddhist philosophy",
    "the railway boom",
    "antibiotic resistance",
    "Renaissance painting",
    "the housing market",
    "black holes",
    "the Inca Empire",
    "video game design",
    "the immune system",
    "trade unions",
    "tropical cyclones",
    "the printing press",
    "college football",
    "organic chemistry",
    "the French Revolution",
    "sleep",
    "container shipping",
    "Russian literature",
    "bird migration",
    "the electoral system",
    "Japanese cooking",
    "radio astronomy",
    "the Roman Senate",
    "punk rock",
    "water pollution",
    "child development",
    "the Suez Canal",
    "chess",
    "gene editing",
    "income tax",
    "polar exploration",
    "television comedy",
    "steel production",
    "Greek mythology",
    "online privacy",
    "the Mughal court",
    "forest fires",
    "nursing",
    "civil aviation",
    "the history of Kenya",
    "semiconductors",
    "modern dance",
    "medieval monasteries",
};

static const char *const held_subjects[] = {
    "lighthouses", "the Hanseatic League", "glaciers",  "opera",      "the postal service", "fungi",
    "cricket",     "Persian poetry",       "dentistry", "map making", "the wool trade",
};

static const char *const prose[] = {
    "The history of {} can be divided into three periods. The first",
    "It was nearly dark when she reached the house, and the door",
    "LONDON, March 4 - A new report on {} has drawn criticism from",
    "1. Definitions. In this Agreement, unless the context requires otherwise,",
    "Scholars have long disagreed about {}. In 1987,",
    "ok so I've been reading way too much about {} lately and honestly",
    "Abstract. We present new evidence on {}, based on",
    "\"You never told me that,\" he said.\n\n\"You never asked,\"",
    "Early life and career\n\nBorn in 1921, the youngest of five children,",
    "Before you install the unit, make sure that",
    "What most people get wrong about {} is",
    "The appellant contends that the trial court erred in",
    "Background\n\nBy the end of the nineteenth century, {}",
    "My grandfather kept a notebook, and on the morning of his funeral I",
    "Officials said on Tuesday that",
    "Chapter 4\n\nIn this chapter we turn to {}, and ask why",
    "Bought this three weeks ago and I have mixed feelings.",
    "The town lies on the north bank of the river, about 40 km from",
    "The ship had been silent for eleven days when the signal",
    "Dear colleagues,\n\nFollowing last week's meeting about {},",
    "The album received mixed reviews on its release. Writing in",
    "Q: How did you first become interested in {}?\n\nA: Well,",
    "Section 12. (a) No person shall, without the written consent of",
    "Researchers who study {} have found that",
    "It is a truth seldom admitted by persons of rank, that",
    "The visitors took the lead in the 23rd minute, when",
    "Ingredients\n\n2 tablespoons olive oil\n1 large onion,",
    "The battle began at dawn on 14 September, when the 3rd Division",
    "Has anyone else had this problem? Every time I try to",
    "The protocol has two phases. In the first, the client",
    "Opinion: It is time to talk honestly about {}.",
    "Once upon a time, in a village at the edge of the marsh,",
    "The species was first described in 1843 by",
    "Shares fell 6.2% in early trading after the company",
    "A 54-year-old woman presented with a two-week history of",
    "The film opens in a small coastal town, where",
    "Thank you all for coming. Tonight I want to speak about {}, because",
};

static const char *const held_prose[] = {
    "The earliest written account of {} dates from",
    "The tenant shall, at the end of the term,",
    "Nobody in the valley remembered a colder winter, and",
    "An exhibition on {} opened this weekend, and",
    "Quick update for those who asked about my trip:",
    "A short guide to {}\n\nAlthough",
};

static const char *const code[] = {
    "import os\nimport sys\n\n\ndef find_duplicates(root):\n",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int read_header(FILE *f,",
    "export async function fetchOrders(userId) {\n  const",
    "class LRUCache:\n    \"\"\"A mapping that forgets",
    "public class AccountService {\n    private final",
    "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n",
    "template <typename T>\nclass RingBuffer {\npublic:\n",
    "    def _parse_line(self, line, strict=False):\n        if not",
    "#!/bin/bash\nset -euo pipefail\n\n# Rotate the",
    "use std::collections::HashMap;\n\npub fn",
    "{\n  \"name\": \"inventory\",\n  \"version\":",
    "/* Remove a node from the tree, and rebalance it. */\nstatic void",
    "package main\n\nimport (\n\t\"fmt\"\n\t\"net/http\"\n)\n\nfunc",
    "import numpy as np\nimport pandas as pd\n\ndf = pd.read_csv(",
    "SELECT c.name, SUM(o.total) AS revenue\nFROM",
    "interface Props {\n  items: Item[];\n",
    "    try:\n        sock = socket.create_connection(",
    "services:\n  web:\n    image:",
    "using System;\nusing System.Linq;\n\nnamespace",
    "# Installation\n\nClone the repository and run:\n\n```sh\n",
    "def test_empty_input_is_rejected():\n    with",
    "\tif (ret < 0)\n\t\tgoto out_unlock;\n\n\tfor (i = 0;",
    "document.querySelector('#search').addEventListener('input',",
    "class Matrix:\n    def __init__(self, rows, cols):\n",
    "    @Override\n    public boolean equals(Object other) {\n",
    ".navbar {\n  display: flex;\n",
    "std::vector<int> shortest_paths(const Graph& graph, int source) {\n",
    "def main(argv=None):\n    parser = argparse.ArgumentParser(",
    "CC = gcc\nCFLAGS = -O2 -Wall\n\n",
    "impl<T: Ord> Heap<T> {\n    /// Removes",
    "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<catalog>\n",
    "#ifndef QUEUE_H\n#define QUEUE_H\n\ntypedef struct",
    "func (s *Store) Get(ctx context.Context, key string) (",
    "import torch\nfrom torch import nn\n\n\nclass",
    "CREATE TABLE employees (\n    id",
    "<?php\n\nfunction validate_form(array $fields)\n{\n",
    "def merge_intervals(intervals: list[tuple[int, int]]) ->",
    "date,station,temperature,humidity\n2019-03-01,",
    "class Invoice < ApplicationRecord\n  belongs_to",
    "diff --git a/src/config.js b/src/config.js\n--- a/src/config.js\n",
};

static const char *const held_code[] = {
    "local function split(text, separator)\n  local",
    "data class Booking(val id: Long, val guest: String)\n\nfun",
    "#!/usr/bin/perl\nuse strict;\nuse warnings;\n\nsub",
    "import Foundation\n\nstruct Playlist {\n    var",
    "object WordCount {\n  def",
    "library(ggplot2)\n\nsummarise_trial <- function(",
};

static const char *const maths[] = {
    "Theorem 2.1. Let $G$ be a finite group and $H$ a subgroup. Then",
    "Problem: A train covers 180 km in 2.5 hours. How far does it go in 4?\nSolution:",
    "To evaluate $\\int_0^1 x^2 e^x \\, dx$, we integrate by parts:",
    "Solve 3x + 7 = 5x - 11.\n\nStep 1:",
    "Let $X$ be a random variable with mean $\\mu$ and variance",
    "The eigenvalues of the matrix A = [[2, 1], [1, 3]] are found by",
    "Proof. We use induction on $n$. For $n = 1$,",
    "A block of mass 4.0 kg slides down a slope of 30 degrees. The force",
    "\\begin{equation}\n\\frac{\\partial u}{\\partial t} =",
    "A shop sells pens at $1.25 each and pads at $3.40. The cost of 12 pens and 5 pads is",
    "Definition. A function $f$ is continuous at a point $a$ if",
    "Example 3. Find the greatest common divisor of 1071 and 462.",
    "The sum of the first n terms of a geometric series is",
    "Two dice are thrown. The probability that their sum exceeds 8",
    "Lemma 4. Every bounded sequence in $\\mathbb{R}^n$",
    "To add the fractions 5/12 and 7/18, first",
};

static const char *const held_maths[] = {
    "In triangle ABC, AB = 13, BC = 14 and CA = 15. Its area",
    "Proposition. A connected graph with $n$ vertices has",
    "A loan of 8,000 at 4.5% is compounded monthly. After",
    "The complex number $z = 1 + i\\sqrt{3}$ has modulus",
};

/* A whole sentence and the start of the next keep a small model in the language. */
static const char *const foreign[] = {
    "Die Stadt liegt am Ufer des Flusses und wurde im Mittelalter gegründet. Im Jahr",
    "Le gouvernement a présenté mercredi un projet de loi très attendu. Selon le",
    "La novela cuenta la historia de una familia que vuelve a su pueblo. Durante los",
    "这座城市位于长江下游，是重要的经济和文化中心。近年来，",
    "La chiesa fu costruita nel tredicesimo secolo e più volte restaurata. All'interno",
    "A empresa anunciou ontem que vai contratar mais trabalhadores. De acordo com",
    "Город был основан в начале восемнадцатого века. В настоящее время",
    "Het onderzoek laat zien dat steeds meer mensen thuis werken. Volgens de",
    "Als sie am Morgen aufwachte, war das Haus still. Sie ging in die Küche und",
    "今日は朝から雨が降っていたので、家で本を読みました。その本は",
    "Il faisait déjà nuit lorsque nous sommes arrivés au village. Mon père",
    "Miasto leży nad rzeką i jest ważnym ośrodkiem przemysłu. W czasie wojny",
    "El agua es una sustancia esencial para todos los seres vivos. En la naturaleza se",
    "Pemerintah akan membangun jalan baru di beberapa daerah tahun ini. Menurut",
    "تقع المدينة على ساحل البحر، وهي من أقدم مدن المنطقة. وفي",
    "Şehir, ülkenin en önemli ticaret merkezlerinden biridir. Son yıllarda",
    "Mit diesem Befehl werden alle Dateien im Verzeichnis gesichert. Wenn die Option",
    "Ieri sera la squadra ha vinto la partita davanti al suo pubblico. L'allenatore ha",
    "La cellule est l'unité de base de tous les êtres vivants. Elle est constituée",
    "서울은 한국에서 가장 큰 도시이다. 최근에는",
    "O rio nasce na serra e atravessa várias cidades até chegar ao mar. A região",
    "Kommunen ligger i södra delen av landet och har många sjöar. Under",
    "Los vecinos protestaron ayer contra el cierre del hospital. El alcalde dijo que",
    "Việt Nam là một quốc gia có bờ biển dài và nhiều sông ngòi. Trong những năm",
    "Вчера вечером мы долго говорили о работе. Он сказал, что",
    "Město leží na soutoku dvou řek a má dlouhou historii. V roce",
    "भारत एक विशाल देश है। यहाँ के लोग",
    "Kaupunki sijaitsee järven rannalla ja on tunnettu teollisuudestaan. Vuonna",
    "机器学习是一种让计算机从数据中学习的方法。它的",
    "Η πόλη βρίσκεται κοντά στη θάλασσα. Το",

    "Die Regierung will die Steuern im kommenden Jahr senken. Kritiker warnen, dass",
    "La commune est située dans une vallée, au sud du département. Son histoire",
    "Para instalar el programa, descargue el archivo y siga las instrucciones. Si",
    "他推开门，发现屋里一个人也没有。桌子上",
    "Quando ero bambino passavo l'estate dai nonni in campagna. Ogni mattina",
    "Naquela manhã, ela acordou mais cedo do que de costume. Abriu a janela e",
    "Учёные обнаружили новый вид растений. По словам",
    "Het dorp ligt aan de rivier en wordt voor het eerst genoemd in 1284. De kerk",
    "Ein Enzym ist ein Stoff, der chemische Reaktionen beschleunigt. Die meisten",
    "東京は日本の首都であり、多くの企業が集まっている。また、",
    "Le présent contrat est conclu pour une durée d'un an. Chacune des parties",
    "Rząd zapowiedział wczoraj zmiany w systemie podatkowym. Według",
    "Fue un pintor y escritor nacido en Sevilla a finales del siglo XIX. Estudió en",
    "Pulau ini terkenal karena pantainya yang indah. Sebagian besar penduduknya",
    "أعلنت الحكومة أمس عن خطة جديدة للتعليم. وقال",
    "Dün akşam arkadaşlarımla uzun bir yürüyüşe çıktık. Hava çok",
    "Ich habe das Gerät seit zwei Wochen und bin ziemlich zufrieden. Allerdings",
    "L'energia solare è una delle fonti rinnovabili più diffuse. Il suo utilizzo",
    "Cette commande affiche la liste des fichiers du répertoire. Si aucune option",
    "어제는 친구와 함께 영화를 보았다. 그",
    "A fotossíntese é o processo pelo qual as plantas produzem energia. Ela ocorre",
    "Regeringen vill att fler unga ska studera vidare. Enligt",
    "Aquella tarde no había nadie en la plaza. María se sentó junto a la fuente y",
    "Hôm qua tôi đi chợ với mẹ từ sáng sớm. Chúng tôi",
    "Программа позволяет работать с файлами. Для этого нужно",
    "Vláda včera schválila návrh nového zákona. Podle",
    "שפה היא דרך להעביר מידע בין אנשים. היא",
    "Hallitus päätti eilen uusista säästöistä. Ministerin mukaan",
    "记者昨天从有关部门了解到，新的规定将于下月实施。根据",
    "ประเทศไทยมีแม่น้ำหลายสาย และ",
};

static const char *const held_foreign[] = {
    "La ciutat és coneguda pel seu port i pels seus mercats. Durant el segle",
    "Byen ligger ved fjorden og har omkring tyve tusind indbyggere. Den blev",
    "Orașul este unul dintre cele mai vechi din țară. În timpul",
    "Селото се намира в полите на планината. През",
    "A város az ország egyik legrégebbi települése. A középkorban",
    "Grad se nalazi na obali mora i poznat je po staroj luci. Tijekom",
};

static const char *const chat[] = {
    "Can you explain {} to me in simple terms?",
    "Write a Python function that checks whether two words are anagrams.",
    "I have a job interview tomorrow and I'm really nervous. Any advice?",
    "Write a short poem about {}.",
    "If 6 workers need 10 days for a job, how long do 15 need? Show your steps.",
    "Quelles sont les meilleures façons d'apprendre une langue ?",
    "List five surprising facts about {}.",
    "Rewrite this more politely: \"Send me the report, it's late again.\"",
    "Why does my JavaScript loop print the same number every time?",
    "Tell me a story in which {} plays a part.",
    "Plan a cheap three-day trip to Lisbon for me.",
    "Was ist der Unterschied zwischen Wetter und Klima?",
    "What are the main arguments in the debate about {}?",
    "Draft an email that asks my landlord to fix the heating.",
    "How do I undo my last git commit?",
    "hey, how's it going? I'm bored",
    "Make a quiz of three questions on {}, with answers.",
    "¿Qué puedo cocinar con arroz, huevos y tomates?",
    "Pretend that you are a detective, and question me about a missing painting.",
    "Give me a JSON object that describes a book about {}.",
    "Translate into French: \"The meeting was moved to Thursday morning.\"",
    "Is it safe to exercise with a cold?",
    "请简单介绍一下太阳系。",
};

static const char *const held_chat[] = {
    "What should a beginner know about {}?",
    "My cat keeps waking me at night. What can I do?",
    "Outline a short talk on {}.",
    "Help me word a toast for my sister's wedding.",
};

static const char *const system_messages[] = {
    NULL,
    "You are a helpful assistant.",
    "Answer clearly and briefly.",
    NULL,
    "You are a patient teacher.",
    "Be friendly, and give examples.",
    "You are an expert. Be precise.",
};

typedef struct List {
    const char *const *items;
    size_t count;
} List;

#define LIST(items)                                                                                \
    { items, COUNT(items) }

static const List openers[N_TEXT_KINDS][2] = {
    [TEXT_PROSE] = {LIST(prose), LIST(held_prose)},
    [TEXT_CODE] = {LIST(code), LIST(held_code)},
    [TEXT_MATHS] = {LIST(maths), LIST(held_maths)},
    [TEXT_FOREIGN] = {LIST(foreign), LIST(held_foreign)},
    [TEXT_CHAT] = {LIST(chat), LIST(held_chat)},
};

static const char *item_at(List list, uint64_t seed, uint64_t turn) {
    return list.items[(hash64(seed) % list.count + turn) % list.count];
}

void qn_opener(char out[MAX_OPENER], TextKind kind, bool held, uint64_t seed, uint64_t turn) {
    static const List topics[2] = {LIST(subjects), LIST(held_subjects)};
    const uint64_t own_seed = hash64(seed) + kind;
    const char *frame = item_at(openers[kind][held], own_seed, turn);
    const char *gap = kind == TEXT_PROSE || kind == TEXT_CHAT ? strstr(frame, "{}") : NULL;
    if (gap)
        snprintf(out, MAX_OPENER, "%.*s%s%s", (int)(gap - frame), frame,
                 item_at(topics[held], ~own_seed, turn), gap + 2);
    else
        snprintf(out, MAX_OPENER, "%s", frame);
}

const char *qn_system_message(uint64_t turn) {
    return system_messages[turn % COUNT(system_messages)];
}
