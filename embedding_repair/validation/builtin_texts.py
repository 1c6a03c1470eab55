"""Short texts, written for this project, on which a repair without data is validated.

No row is ever trained on them.
"""

PASSAGES = (
    "The train left the station a few minutes after six. Most of the passengers were asleep, and "
    "the rest were looking out of the window at the rain.",
    "I loved this book from the first page. The characters are warm and funny, and the ending "
    "made me want to start all over again.",
    "Heat the oil in a large pan, add the onions, and cook them slowly until they are soft. Stir "
    "in the rice, pour in the water, and cover it with a lid.",
    "The company said on Tuesday that its profits fell by 12 percent last year, mainly because of "
    "higher energy prices and weak demand in Europe.",
    "What a waste of money! The screen stopped working after two days, and nobody at the shop "
    "would answer my calls or give me a refund.",
    "Plants use the energy of sunlight to turn water and carbon dioxide into sugar. The process "
    "releases oxygen, which animals need in order to breathe.",
    '"Where have you been?" asked her mother. Anna took off her wet coat, sat down by the fire, '
    "and said that it was a very long story.",
    "To install the program, download the file and open it. If you see an error message, check "
    "that you have enough free space on your computer and try again.",
    "The home team scored twice in the second half and won the match by three goals to one. They "
    "will play in the final in London next Saturday.",
    "Thank you so much for the wonderful evening. The food was delicious, the music was perfect, "
    "and it was great to see all our old friends again.",
    "The city was founded in the twelfth century on the north bank of the river. It grew quickly "
    "as a center of trade, and today it has about 250,000 inhabitants.",
    "I am so tired and sad today. My car broke down on the way to work, I missed an important "
    "meeting, and now I think that I am getting a cold.",
    "Doctors recommend regular exercise and a balanced diet. People who walk for half an hour "
    "every day have a lower risk of heart disease than those who do not.",
    "The court ruled that the new law does not apply to contracts signed before January. The "
    "government has not yet decided whether it will appeal.",
    "How do I get from the airport to the hotel? Is there a bus that runs at night, or would it "
    "be better to take a taxi?",
    "Peter Miller was born in Chicago and studied history at a small college in Ohio. After the "
    "war he moved to France, where he worked as a teacher.",
    "The film is far too long, the story makes no sense, and the actors look as bored as the "
    "audience. It is the worst thing that I have seen this year.",
    "Tomorrow will be cold and cloudy, with strong winds along the coast and some snow in the "
    "mountains. The weather should improve by the end of the week.",
    "A prime number can be divided only by one and by itself. For example, seven is prime, but "
    "nine is not, because it is equal to three times three.",
    "We had a fantastic holiday by the sea. The rooms were clean and bright, the staff were "
    "friendly, and the children cannot wait to go back next summer.",
    "Please send me your comments on the report by Friday afternoon. If anything is unclear, we "
    "can discuss it when we meet in the office next week.",
    "The old man walked slowly down to the harbor, as he did every morning. He watched the boats "
    "come in, bought two fish, and carried them home in a basket.",
    "Many students find it hard to learn a second language. The best way to improve is to read, "
    "listen and speak a little every day, and not to be afraid of mistakes.",
    "Police are looking for a driver who left the scene of an accident on Monday night. Two "
    "people were taken to hospital, but their injuries are not serious.",
)

# A user's message, and the assistant's reply.
CONVERSATIONS = (
    ("Why do leaves fall in autumn?", "Trees drop their leaves to save water during the winter."),
    ("Can you suggest a name for a black cat?", "Sure! You could call your cat Shadow."),
    ("How do I boil an egg?", "Put the egg in boiling water and cook it for about eight minutes."),
    ("What does a dentist do?", "A dentist is a doctor who takes care of your teeth and gums."),
    ("I passed my exam today.", "Congratulations! That is great news, and you should be proud."),
    ("Name three kinds of fruit.", "Three kinds of fruit are apples, oranges and bananas."),
    ("Is the sun a star?", "Yes, the sun is a star at the center of our solar system."),
    ("I need help with a letter.", "Of course. Please tell me what you would like to write about."),
)
