#include "runtime/eval/bundled_text.h"

namespace kconv {

constexpr std::string_view kBundledText = R"text(
The ferry at Orlen stopped running in the autumn of the year that the bridge was opened, and for a
long time nobody knew what to do with the boat. It lay against the landing with its ropes turning
green. The man who had worked it for thirty years came down every morning as he always had, pumped
out the rain, and sat on the bench with his back to the new road. When people asked him why he
bothered, he said that a bridge was a fine thing until the day it was closed, and that he had seen
the river do what it liked with finer things than that.

In the third winter the river rose higher than anyone could remember. It came over the low fields in
the night, and by morning it had carried away the bank at the north end of the bridge, so that the
road ended in the air. The doctor lived on one side of the water and half of his patients on the
other. Before noon there was a line of people waiting at the old landing, and none of them quite
liked to look the ferryman in the face. He took them over six at a time, and charged the old fare.

"You might at least say that you told us so," said the doctor, on his way back.

"I might," said the ferryman. "Would it make the boat go any faster?"

"No, I suppose it would not."

"Then take the other oar, and mind the tree. It was not there yesterday."

A river floods when more water reaches it than its channel can carry away. That much is obvious, but
the amount of rain is only a part of the story. Dry soil can take in a great deal before any of it
runs off, whereas ground that is frozen, paved or already wet sheds nearly everything that falls on
it. The shape of the valley matters too. If several streams are about the same length, the water
from all of them arrives at the same moment, and the peak is high and short. If their lengths
differ, the same storm is spread over many hours and may do no harm at all. For this reason two
towns that have had the same weather can have very different weeks.

Engineers describe a flood by how often it is to be expected. A hundred-year flood is one that has a
chance of one in a hundred of being reached in any given year. The name is unfortunate, because it
suggests that the river keeps a calendar. In fact the chance of getting through one year without
such a flood is 0.99, and the chance of getting through thirty is 0.99 multiplied by itself thirty
times, which is about 0.74. So a family that lives for thirty years in a house at that level has
about one chance in four of seeing water in the kitchen. The same calculation is easy to write as a
program:

def chance_of_flood(return_period, years):
    """The probability of at least one flood in the given number of years."""
    if return_period < 1 or years < 0:
        raise ValueError("the period must be at least 1 and the years at least 0")
    dry_year = 1 - 1 / return_period
    return 1 - dry_year ** years

for years in (1, 10, 30, 100):
    print(f"{years:3d} years: {chance_of_flood(100, years):.0%}")

To make a plain loaf, put 500 grams of flour in a large bowl with two teaspoons of salt and one of
dried yeast. Add 350 millilitres of water and stir until no dry flour is left. Cover the bowl and
leave it for an hour, then fold the dough over on itself a few times with a wet hand. Do this twice
more, half an hour apart. When the dough has doubled in size, shape it into a ball and let it rest
while the oven heats to 230 degrees. Bake it for forty minutes, or until it sounds hollow when you
knock on the bottom. The hardest step is the last one, which is to let it cool before you cut it.

Bread rises because yeast is alive. It feeds on sugars that are released from the starch in the
flour, and gives off carbon dioxide and a little alcohol. The gas would simply escape if it were not
for gluten, a network of proteins that forms when wheat flour is mixed with water. In a warm room
the yeast works quickly, and in a cold one slowly, but the slow loaf usually tastes better, since
other changes have had time to take place. In the oven the bubbles expand, the yeast dies, and the
starch sets around the holes that it has left behind.

Dear Ms. Aldous,

Thank you for your letter of 14 March. I am sorry that the books reached you damaged, and that you
had to write twice before you had an answer. We have looked into the matter and found that the box
was left outside overnight at the depot. A new set was sent this morning and should be with you by
Friday. There is no need to return the first one. We have also refunded the cost of postage, which
was $12.40, to the card that you used for the order. Please let me know if there is anything else
that I can do.

Yours sincerely,
The Orders Department

Question: A train leaves the station at 9:15 and travels at 80 kilometres an hour. A second train
leaves the same station at 10:00 and follows it at 110 kilometres an hour. When does the second
train catch up with the first?

Answer: By 10:00 the first train has been moving for three quarters of an hour, so it is 80 * 3 / 4
= 60 kilometres ahead. The second train gains 110 - 80 = 30 kilometres every hour. It therefore
needs 60 / 30 = 2 hours, and catches up at 12:00. To check this, note that the first train has then
gone 80 * 2.75 = 220 kilometres, and the second 110 * 2 = 220 kilometres.

To find a word in a dictionary, nobody starts at the first page. One opens the book near the middle,
sees whether the word comes earlier or later, and forgets about the other half. Each look halves the
number of pages that remain, so a thousand pages need about ten looks and a million only twenty. The
idea is simple, but it is surprisingly easy to get wrong at the ends:

// Returns the index of the first element that is not less than the key.
size_t lower_bound(const int* values, size_t count, int key) {
  size_t low = 0;
  size_t high = count;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (values[middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

The library keeps a record of each loan, which looks like this:

{"title": "A History of Clocks", "copy": 3, "due": "2019-06-21", "renewed": false, "fine": 0.0}

Le marché ouvre à sept heures, mais les meilleurs légumes sont déjà vendus quand le soleil arrive
sur la place. Ma grand-mère y allait tous les samedis avec le même panier, et elle ne rentrait
jamais sans avoir parlé à tout le monde.

Der Zug hatte zwanzig Minuten Verspätung, und auf dem Bahnsteig war es kalt. Wir tranken Tee aus
einer Flasche und sahen zu, wie der Schnee langsam die Schienen bedeckte.

Cuando éramos niños, pasábamos el verano en un pueblo cerca del mar. Por la mañana ayudábamos en el
huerto, y por la tarde nadie nos preguntaba adónde íbamos.

今天早上下了一场大雨，路上的人很少。我在车站等了半个小时，
才发现自己把雨伞忘在家里了。到了下午，天气又变好了。

The moon has no light of its own. Half of it is always lit by the sun, just as half of the earth is,
and what we call its phases are only the changing share of that half that we can see. When the moon
is on the far side of us from the sun, we see all of the bright half, and it rises as the sun sets.
Two weeks later it is between us and the sun, and we see nothing. Many people believe that the dark
part is the shadow of the earth, but that shadow falls on the moon only during an eclipse. Anyone
can test this by looking for a half moon in the daytime, when both it and the sun are in the sky and
the earth is plainly not between them.

It is often said that we should trust experience rather than theory, as though the two were rivals.
But experience does not come with its lessons written on it. The farmer who has seen the rain follow
a red morning a hundred times has a theory, whether or not he calls it one, and the day on which the
rain fails to come will teach him something only if he was expecting it. What matters is not whether
we have ideas about the world, for we cannot help having them. It is whether we have put them in
such a way that the world has a chance to tell us that we are wrong.

The old woman lived alone at the top of the hill, and the children of the village believed that she
had a chest of gold under her floor. One evening the smallest of them was sent up with a basket of
eggs. He found the door open and the woman asleep in her chair, with the fire nearly out. He stood
for a while and looked at the floor, which was made of stone and had not been lifted since the house
was built. Then he went out to the shed, brought in as much wood as he could carry, and made up the
fire. When the others asked him what he had seen, he said that it was all true, and that he had
promised not to tell them where it was.
)text";

}  // namespace kconv
