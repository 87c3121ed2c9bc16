"""ConSoR's four word lists, in a form that reads well inside a prompt.

Scenes and attributes name the categories of Places365 (Zhou et al., 2017; MIT licence, copyright
2017 Bolei Zhou and MIT CSAIL Computer Vision), whose attributes come from the SUN database.
Objects are ImageNet-1k's classes as open_clip names them. Emotions are from Plutchik's wheel.
"""

from collections.abc import Mapping, Sequence
from functools import cache

SCENES = """
airfield, airplane cabin, airport terminal, alcove, alley, amphitheater, amusement arcade,
amusement park, outdoor apartment building, aquarium, aqueduct, arcade, arch,
archaeological excavation, archive, hockey arena, performance arena, rodeo arena, army base,
art gallery, art school, art studio, artist's loft, assembly line, outdoor athletic field,
public atrium, attic, auditorium, auto factory, auto showroom, badlands, bakery shop,
exterior balcony, interior balcony, ball pit, ballroom, bamboo forest, bank vault, banquet hall,
bar, barn, barn door, baseball field, basement, indoor basketball court, bathroom, indoor bazaar,
outdoor bazaar, beach, beach house, beauty salon, bedchamber, bedroom, beer garden, beer hall,
berth, biology laboratory, boardwalk, boat deck, boathouse, bookstore, indoor booth,
botanical garden, indoor bow window, bowling alley, boxing ring, bridge, building facade, bullring,
burial chamber, bus interior, indoor bus station, butcher's shop, butte, outdoor cabin, cafeteria,
campsite, campus, natural canal, urban canal, candy store, canyon, car interior, carrousel, castle,
catacomb, cemetery, chalet, chemistry lab, child's room, indoor church, outdoor church, classroom,
clean room, cliff, closet, clothing store, coast, cockpit, coffee shop, computer room,
conference center, conference room, construction site, corn field, corral, corridor, cottage,
courthouse, courtyard, creek, crevasse, crosswalk, dam, delicatessen, department store, sand desert,
desert vegetation, desert road, outdoor diner, dining hall, dining room, discotheque,
outdoor doorway, dorm room, downtown, dressing room, driveway, drugstore, elevator door,
elevator lobby, elevator shaft, embassy, engine room, entrance hall, indoor escalator, excavation,
fabric store, farm, fast food restaurant, cultivated field, wild field, field road, fire escape,
fire station, fishpond, indoor flea market, indoor florist shop, food court, football field,
broadleaf forest, forest path, forest road, formal garden, fountain, galley, indoor garage,
outdoor garage, gas station, exterior gazebo, indoor general store, outdoor general store,
gift shop, glacier, golf course, indoor greenhouse, outdoor greenhouse, grotto, indoor gymnasium,
indoor hangar, outdoor hangar, harbor, hardware store, hayfield, heliport, highway, home office,
home theater, hospital, hospital room, hot spring, outdoor hotel, hotel room, house,
outdoor hunting lodge, ice cream parlor, ice floe, ice shelf, indoor ice skating rink,
outdoor ice skating rink, iceberg, igloo, industrial area, outdoor inn, islet, indoor jacuzzi,
jail cell, japanese garden, jewelry shop, junkyard, kasbah, outdoor kennel, kindergarten classroom,
kitchen, lagoon, natural lake, landfill, landing deck, laundromat, lawn, lecture room,
legislative chamber, indoor library, outdoor library, lighthouse, living room, loading dock, lobby,
lock chamber, locker room, mansion, manufactured home, indoor market, outdoor market, marsh,
martial arts gym, mausoleum, medina, mezzanine, water moat, outdoor mosque, motel, mountain,
mountain path, snowy mountain, indoor movie theater, indoor museum, outdoor museum, music studio,
natural history museum, nursery, nursing home, oast house, ocean, office, office building,
office cubicles, oil rig, operating room, orchard, orchestra pit, pagoda, palace, pantry, park,
indoor parking garage, outdoor parking garage, parking lot, pasture, patio, pavilion, pet shop,
pharmacy, phone booth, physics laboratory, picnic area, pier, pizzeria, playground, playroom, plaza,
pond, porch, promenade, indoor pub, racecourse, raceway, raft, railroad track, rainforest,
reception, recreation room, repair shop, residential neighborhood, restaurant, restaurant kitchen,
restaurant patio, rice paddy, river, rock arch, roof garden, rope bridge, ruin, runway, sandbox,
sauna, schoolhouse, science museum, server room, shed, shoe shop, shopfront, indoor shopping mall,
shower, ski resort, ski slope, sky, skyscraper, slum, snowfield, soccer field, stable,
baseball stadium, football stadium, soccer stadium, indoor stage, outdoor stage, staircase,
storage room, street, subway station platform, supermarket, sushi bar, swamp, swimming hole,
indoor swimming pool, outdoor swimming pool, outdoor synagogue, television room, television studio,
asian temple, throne room, ticket booth, topiary garden, tower, toyshop, train interior,
train station platform, tree farm, tree house, trench, tundra, deep ocean underwater, utility room,
valley, vegetable garden, veterinarian's office, viaduct, village, vineyard, volcano,
outdoor volleyball court, waiting room, water park, water tower, waterfall, watering hole, wave,
wet bar, wheat field, wind farm, windmill, yard, youth hostel, zen garden
"""
ATTRIBUTES = """
boating, driving, biking, transporting, sunbathing, touring, hiking, climbing, camping, reading,
studying, training, research, diving, swimming, bathing, eating, cleaning, socializing,
congregating, waiting in line, competing, sports, exercise, playing, gaming, spectating, farming,
constructing, shopping, medical activity, working, using tools, digging, conducting business,
praying, fencing, railing, wire, railroad, trees, grass, vegetation, shrubbery, foliage, leaves,
flowers, asphalt, pavement, shingles, carpet, brick, tiles, concrete, metal, paper, wood, vinyl,
plastic, cloth, sand, rock, dirt, marble, glass, surf, ocean, running water, still water, ice, snow,
clouds, smoke, fire, natural light, sunny, indoor lighting, aged, glossy, matte, sterile, moist,
dry, dirty, rusty, warm, cold, natural, man-made, open area, semi-enclosed area, enclosed area,
far-away horizon, no horizon, rugged scene, vertical components, horizontal components, symmetrical,
cluttered space, scary, soothing, stressful
"""
EMOTIONS = """
ecstasy, joy, serenity, admiration, trust, acceptance, terror, fear, apprehension, amazement,
surprise, distraction, grief, sadness, pensiveness, loathing, disgust, boredom, rage, anger,
annoyance, vigilance, anticipation, interest
"""

ANIMALS = 398  # ImageNet's first 398 classes
# CLIP must pick some words for every photo, whether or not they fit, and it often picks them by how
# the people look. These could demean them, sexualise them, call them criminal, or guess at their
# health, origin or religion. Stored runs depend on this list, so a change needs a migration.
OFFENSIVE = """
burial chamber, catacomb, corral, jail cell, junkyard, landfill, natural history museum,
nursing home, outdoor kennel, pet shop, slum, stable, swamp, veterinarian's office, watering hole,
kasbah, medina, igloo, indoor church, outdoor church, outdoor mosque, outdoor synagogue,
asian temple,

aged, dirt, dirty, moist, rusty, scary, sterile, praying,

disgust, loathing, rage, terror,

trash can, garbage truck, toilet seat, toilet paper, plunger, diaper, doormat, mop, broom, barrel,
rain barrel, dumbbell, punching bag, weighing scale, piggy bank, muzzle, mousetrap, dog sled, tank,
cauldron, carved pumpkin, hair wig, mask, face powder, chain, dishwasher, shipwreck,
banana, cabbage, dough, hot dog, meatloaf, mashed potatoes, drumstick, coral fungus,
stinkhorn mushroom, earth star fungus, hen of the woods mushroom, rapeseed,
bra, bikini, miniskirt, tights, one-piece bathing suit, feather boa, screw,
prison, police van, guillotine, assault rifle, rifle, revolver, holster, bulletproof vest, missile,
cleaver, hatchet, chainsaw, balaclava ski mask, Pickelhaube,
syringe, pill bottle, whiskey jug, neck brace, crutch, stretcher, oxygen mask,
gas mask or respirator, mobile home,
abaya, kimono, sarong, sombrero, poncho, maraca, burrito, guacamole, wok, gong, rickshaw, yurt,
totem pole, thatched roof, cliff dwelling, bullock cart, mosque, prayer rug, stupa, church, altar,
monastery, vestment
"""


def split(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


@cache
def excluded_words() -> frozenset[str]:
    """The words that are never shown for a photo, and that new runs leave out of their corpora."""
    from open_clip import IMAGENET_CLASSNAMES  # slow to import, so only when it is needed

    return frozenset([*IMAGENET_CLASSNAMES[:ANIMALS], *split(OFFENSIVE)])


def without_excluded(corpora: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    excluded = excluded_words()
    return {name: [x for x in words if x not in excluded] for name, words in corpora.items()}


def word_lists(full: bool = False) -> dict[str, list[str]]:
    """The four corpora. With full=True they are the paper's, animals and all."""
    from open_clip import IMAGENET_CLASSNAMES

    corpora = {
        "scene": split(SCENES),
        "attribute": split(ATTRIBUTES),
        "object": list(IMAGENET_CLASSNAMES),
        "emotion": split(EMOTIONS),
    }
    return corpora if full else without_excluded(corpora)
