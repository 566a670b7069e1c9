-- An aggregate whose input has retractions.
SELECT number % 16, max(total), sum(total)
FROM (SELECT number, sum(value) AS total FROM events GROUP BY number)
GROUP BY ALL;
