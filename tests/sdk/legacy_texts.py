"""Short product reviews, to be saved in the code pages that spreadsheets write for each language."""

# fmt: off
WESTERN = {
    "English": ["Nice…", "Doesn’t work – returned it", "It’s a “great” product, I’d buy it again", "Paid £20 for this", "Works at 40°C", "The café loves it"],  # noqa: E501
    "French": ["Déçu de la qualité", "Livré à temps", "Le café est très bon", "Ça ne fonctionne pas, même après réparation", "Un peu cher à mon goût", "Service client très réactif"],  # noqa: E501
    "German": ["Sehr schön verarbeitet", "Die Größe passt überhaupt nicht", "Für den Preis völlig in Ordnung", "Gerät läuft zuverlässig", "Lieferung kam zu spät", "Würde ich wieder kaufen"],  # noqa: E501
    "Spanish": ["El niño está muy contento", "Muy buena atención", "¿Dónde está mi pedido?", "Llegó rápido y en buen estado", "El tamaño es pequeño", "La batería duró un día"],  # noqa: E501
    "Portuguese": ["Não gostei da qualidade", "Ótimo preço e entrega rápida", "A instalação é fácil", "Você não vai se arrepender", "Já é a terceira vez que compro", "Atenção ao tamanho"],  # noqa: E501
    "Italian": ["La qualità è ottima", "Non lo comprerò più", "È arrivato lunedì", "Il caffè è buono", "Così così, però funziona", "Perché costa tanto?"],  # noqa: E501
    "Swedish": ["Mycket nöjd med köpet", "Leveransen var för långsam", "Går sönder direkt", "Väldigt bra kvalitet", "Rekommenderas å det varmaste", "Storleken stämmer"],  # noqa: E501
    "Danish": ["Rigtig god størrelse", "Hurtig levering på få dage", "Værd at købe", "Den går hurtigt i stykker", "Dårlig kundeservice", "Jeg er særdeles tilfreds"],  # noqa: E501
}
OTHERS = {
    "cp1250": ["Přesná dodávka, děkuji za ochotu", "Příliš malé, vrátil jsem to", "Świetna jakość, polecam każdemu", "Przesyłka dotarła później", "Köszönöm, nagyon jó minőségű termék", "Odličan proizvod, naručit ću još"],  # noqa: E501
    "cp1251": ["Отличный товар", "Доставка была быстрой", "Не работает", "Размер не подошёл", "Спасибо продавцу", "Качество хорошее"],  # noqa: E501
    "cp1254": ["Kargo çok hızlı geldi, teşekkür ederim", "Ürün çalışmıyor", "Fiyatına göre başarılı", "Beğenmedim, iade ettim", "Çok kullanışlı", "Satıcıya teşekkürler"],  # noqa: E501
    "shift_jis": ["とても良い商品です", "配送が早かったです", "サイズが合いません", "また購入します", "すぐに壊れました", "値段の割に良いです"],  # noqa: E501
}
# fmt: on


def tables(texts, encoding, sizes):
    """Yields the cells and the bytes of CSV files with so many rows, leaving out the texts that the encoding lacks."""
    texts = [text for text in texts if text.encode(encoding, "replace").decode(encoding) == text]
    for size in sizes if texts else ():
        for first in range(len(texts) if size < len(texts) else 1):
            cells = [texts[(first + row) % len(texts)] for row in range(size)]
            rows = "".join(f'{number},"{cell}"\r\n' for number, cell in enumerate(cells))
            yield cells, f"id,review\r\n{rows}".encode(encoding)
