# Scores the new images in a bucket, and fails if a check on the image feed does not pass.
#
#   boxscore score nightly_scoring.yaml --data s3://BUCKET/incoming --run RUN --out SCORES --execution-id ID

models: best
max_error_rate: 0.02

# Each query must return no rows. If one returns a row, the command exits with status 5.
# The view new_predictions has the rows that this execution wrote, in any of its attempts.
checks:
  images arrived in the last day: |
    SELECT max(started_at) AS last_arrival FROM runs WHERE new + changed > failed
    HAVING last_arrival < now() - INTERVAL 23 HOUR
  the model still finds something: |
    SELECT model, count(*) AS images FROM new_predictions WHERE status = 'ok'
    GROUP BY model HAVING images >= 100 AND sum("count") = 0
  the feed is not frozen on one frame: |
    SELECT any_value(image) AS example, count(DISTINCT image) AS copies FROM new_predictions WHERE status = 'ok'
    GROUP BY content_hash HAVING copies >= 100
